/** What the sidebar and the status bar show, and when it is fetched. */
import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { type Kernel, ServerConnection } from '@jupyterlab/services';
import { VDomModel } from '@jupyterlab/ui-components';
import { Poll } from '@lumino/polling';

import { messageOf } from './format';
import { ask } from './kernel';
import type { IKernelState, IOverview, Server } from './server';

// With the server's one reading a second, no figure is ever two seconds old.
const INTERVAL_MS = 700;
// A kernel writes its state a moment after a cell ends.
const SETTLE_MS = 2500;

export type Failure = { kind: 'missing' | 'forbidden' | 'other'; message: string };
export type LoadAttempt = { kernel: string; at: number; error?: Error };

export class GpuModel extends VDomModel {
  overview: IOverview | null = null;
  failure: Failure | null = null;
  holdersProblem: string | null = null;
  loadAttempt: LoadAttempt | null = null;
  settings = { showInStatusBar: true, timelineMinutes: 3 };
  hasStatusBar = false;

  private panelIsVisible = false;
  private activeUntil = 0;
  private holdersAskedFor = '';
  private watched: NotebookPanel | null = null;
  private readonly poll = new Poll({
    factory: () => this.refresh(),
    frequency: { interval: INTERVAL_MS, backoff: false },
    standby: () => document.hidden || !this.isWanted()
  });

  constructor(
    readonly server: Server,
    readonly notebooks: INotebookTracker
  ) {
    super();
    notebooks.currentChanged.connect(() => this.follow(notebooks.currentWidget));
    this.follow(notebooks.currentWidget);
  }

  get notebook(): NotebookPanel | null {
    return this.notebooks.currentWidget;
  }

  get kernel(): Kernel.IKernelConnection | null {
    return this.notebook?.sessionContext.session?.kernel ?? null;
  }

  /** Null until the server has answered about this very kernel. */
  get kernelState(): IKernelState | null {
    const state = this.overview?.kernel;
    return state && state.id === this.kernel?.id ? state : null;
  }

  setPanelVisible(visible: boolean): void {
    this.panelIsVisible = visible;
    void this.poll.refresh();
  }

  changed(): void {
    this.stateChanged.emit();
  }

  async refresh(): Promise<void> {
    try {
      this.overview = await this.server.overview(this.kernel?.id);
      this.failure = null;
      void this.refreshHolders();
    } catch (error) {
      const status = error instanceof ServerConnection.ResponseError ? error.response.status : 0;
      const kind = status === 404 ? 'missing' : status === 403 ? 'forbidden' : 'other';
      this.failure = { kind, message: messageOf(error) };
    }
    this.changed();
  }

  override dispose(): void {
    this.poll.dispose();
    super.dispose();
  }

  /** With the sidebar closed, the status bar needs figures only around a running cell. */
  private isWanted(): boolean {
    const isActive = this.kernel?.status === 'busy' || Date.now() < this.activeUntil;
    const showsStatus = this.hasStatusBar && this.settings.showInStatusBar && !this.failure;
    return this.panelIsVisible || (showsStatus && isActive && !this.overview?.problem);
  }

  private follow(notebook: NotebookPanel | null): void {
    this.watched?.sessionContext.statusChanged.disconnect(this.noteActivity);
    this.watched = notebook;
    notebook?.sessionContext.statusChanged.connect(this.noteActivity);
    this.noteActivity();
  }

  private readonly noteActivity = (): void => {
    this.activeUntil = Date.now() + SETTLE_MS;
    this.changed();
  };

  /** Once for each change, and only of an idle kernel, so that none is kept from being culled. */
  private async refreshHolders(): Promise<void> {
    const [kernel, state] = [this.kernel, this.kernelState];
    if (!this.panelIsVisible || kernel?.status !== 'idle' || state?.status !== 'loaded') {
      return;
    }
    const key = `${state.id} ${state.pid} ${state.revision}`;
    if (state.holders?.revision !== state.revision && this.holdersAskedFor !== key) {
      this.holdersAskedFor = key;
      this.holdersProblem = await ask(kernel, 'holders').then(() => null, messageOf);
    }
  }
}
