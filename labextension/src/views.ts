/** Follows the notebook or console that the user works in, and moves among its cells. */
import type { ILabShell } from '@jupyterlab/application';
import type { ISessionContext } from '@jupyterlab/apputils';
import { type INotebookTracker, NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { Signal } from '@lumino/signaling';

/** A notebook or a console. */
export interface KernelView {
  readonly sessionContext: ISessionContext;
  readonly title: { label: string };
  readonly isDisposed: boolean;
  readonly console?: { replaceSelection(text: string): void };
  activate(): void;
}

function asKernelView(widget: object | null): KernelView | null {
  if (widget instanceof NotebookPanel) {
    return widget;
  }
  // A console is recognised by its properties, because some front ends lack the console package.
  if (widget && 'console' in widget && 'sessionContext' in widget) {
    return widget as KernelView;
  }
  return null;
}

export class ViewTracker {
  /** This fires when another view comes to the front, and when its kernel's status changes. */
  readonly changed = new Signal<this, void>(this);
  private lastInFront: KernelView | null = null;

  constructor(
    private readonly notebooks: INotebookTracker,
    private readonly shell: ILabShell | null
  ) {
    notebooks.currentChanged.connect(this.follow);
    shell?.currentChanged.connect(this.follow);
    this.follow();
  }

  /** While a terminal or an editor is in front, this is the view that was in front before. */
  get current(): KernelView | null {
    if (this.lastInFront?.isDisposed) {
      return this.notebooks.currentWidget;
    }
    return this.lastInFront;
  }

  get currentName(): string {
    return this.current?.title.label ?? '';
  }

  get isCurrentInFront(): boolean {
    return !this.shell || asKernelView(this.shell.currentWidget) === this.current;
  }

  /** Finds the session context of any open notebook or console that uses this kernel. */
  contextOf(kernelId: string): ISessionContext | undefined {
    const views = [this.current];
    this.notebooks.forEach(notebook => views.push(notebook));
    for (const widget of this.shell?.widgets('main') ?? []) {
      views.push(asKernelView(widget));
    }
    const view = views.find(view => view?.sessionContext.session?.kernel?.id === kernelId);
    return view?.sessionContext;
  }

  private readonly follow = (): void => {
    this.lastInFront?.sessionContext.statusChanged.disconnect(this.emitChanged);
    this.lastInFront = this.viewInFront() ?? this.current ?? this.notebooks.currentWidget;
    this.lastInFront?.sessionContext.statusChanged.connect(this.emitChanged);
    this.emitChanged();
  };

  private viewInFront(): KernelView | null {
    if (this.shell) {
      return asKernelView(this.shell.currentWidget);
    }
    return this.notebooks.currentWidget;
  }

  private readonly emitChanged = (): void => this.changed.emit();
}

/** Finds the cell by its id, which survives a move. Returns false if the cell has been deleted. */
export function goToCell(view: KernelView, cellId: string | null): boolean {
  if (view instanceof NotebookPanel) {
    const notebook = view.content;
    const index = notebook.widgets.findIndex(cell => cell.model.id === cellId);
    if (index < 0) {
      return false;
    }
    notebook.deselectAll();
    notebook.activeCellIndex = index;
    void notebook.scrollToItem(index);
  }
  view.activate();
  return true;
}

/** Adds the code below the active cell, or at a console's prompt, without running it. */
export function insertCode(view: KernelView, code: string): void {
  if (view instanceof NotebookPanel) {
    const notebook = view.content;
    NotebookActions.insertBelow(notebook);
    if (notebook.activeCell?.model.type !== 'code') {
      NotebookActions.changeCellType(notebook, 'code');
    }
    notebook.activeCell?.model.sharedModel.setSource(code);
  } else {
    view.console?.replaceSelection(code);
  }
  view.activate();
}
