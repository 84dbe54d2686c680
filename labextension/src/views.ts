/** Follows the notebook or console that the user works in. */
import type { ILabShell } from '@jupyterlab/application';
import type { ISessionContext } from '@jupyterlab/apputils';
import { type INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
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

  /** This is empty for a console. */
  get currentPath(): string {
    const view = this.current;
    return view instanceof NotebookPanel ? view.context.localPath : '';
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

  /** Several notebooks can share a kernel, and then the current one is meant. */
  notebookOf(kernelId: string): NotebookPanel | undefined {
    const usesIt = (view: KernelView) => view.sessionContext.session?.kernel?.id === kernelId;
    const current = this.current;
    if (current instanceof NotebookPanel && usesIt(current)) {
      return current;
    }
    return this.notebooks.find(usesIt);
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
