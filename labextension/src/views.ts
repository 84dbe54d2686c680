/** The notebook or console that the user is working in. */
import type { ILabShell } from '@jupyterlab/application';
import type { ISessionContext } from '@jupyterlab/apputils';
import { type INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { Signal } from '@lumino/signaling';

/** A notebook, or a console. Those are known by their shape, since not every front end has them. */
export interface KernelView {
  readonly sessionContext: ISessionContext;
  readonly title: { label: string };
  readonly isDisposed: boolean;
  readonly console?: { replaceSelection(text: string): void };
  activate(): void;
}

function asView(widget: object | null | undefined): KernelView | null {
  const isConsole = !!widget && 'console' in widget && 'sessionContext' in widget;
  return widget instanceof NotebookPanel || isConsole ? (widget as KernelView) : null;
}

export class Front {
  /** Another view has come to the front, or this one's kernel has a new status. */
  readonly changed = new Signal<this, void>(this);
  private last: KernelView | null = null;

  constructor(
    private readonly notebooks: INotebookTracker,
    private readonly shell: ILabShell | null
  ) {
    notebooks.currentChanged.connect(this.follow);
    shell?.currentChanged.connect(this.follow);
    this.follow();
  }

  /** Behind a terminal or an editor, it is the last one that was in front. */
  get view(): KernelView | null {
    return this.last?.isDisposed ? this.notebooks.currentWidget : this.last;
  }

  get isInFront(): boolean {
    return !this.shell || asView(this.shell.currentWidget) === this.view;
  }

  get name(): string {
    return this.view?.title.label ?? '';
  }

  /** That of any open notebook or console with this kernel. */
  contextOf(kernel: string): ISessionContext | undefined {
    const widgets = this.shell ? Array.from(this.shell.widgets('main')) : [];
    const views = [this.view, ...this.notebooks.filter(() => true), ...widgets.map(asView)];
    return views.find(view => view?.sessionContext.session?.kernel?.id === kernel)?.sessionContext;
  }

  private readonly follow = (): void => {
    this.last?.sessionContext.statusChanged.disconnect(this.emit);
    const current = this.shell ? asView(this.shell.currentWidget) : this.notebooks.currentWidget;
    this.last = current ?? this.view ?? this.notebooks.currentWidget;
    this.last?.sessionContext.statusChanged.connect(this.emit);
    this.emit();
  };

  private readonly emit = (): void => this.changed.emit();
}
