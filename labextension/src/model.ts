/** What the sidebar and the status bar show, and when it is fetched. */
import type { Kernel } from '@jupyterlab/services';
import { VDomModel } from '@jupyterlab/ui-components';
import { Poll } from '@lumino/polling';

import { messageOf } from './format';
import type { Front } from './views';
import { ask } from './kernel';
import { type IKernelState, type IOverview, type IProcess, type Server, statusOf } from './server';

// With the server's one reading a second, no figure is ever two seconds old.
const INTERVAL_MS = 700;
// A kernel writes its state a moment after a cell ends.
const SETTLE_MS = 2500;
const RETRY_MS = 3000;
// An idle kernel's memory can change too, as when it parks itself.
const WHILE_IDLE_MS = 30_000;

export type Failure = { kind: 'missing' | 'forbidden' | 'other'; message: string };

/** What is remembered of one process. A restart keeps the kernel's id, and must drop all this. */
export interface IMemory {
  loadAttempt?: { at: number; error?: Error };
  holdersAskedFor?: number | null;
  holdersProblem?: string | null;
}

export class GpuModel extends VDomModel {
  overview: IOverview | null = null;
  failure: Failure | null = null;
  /** What the action that is under way is doing. */
  pending: string | null = null;
  memory: IMemory = {};
  settings = { showInStatusBar: true, timelineMinutes: 3 };
  hasStatusBar = false;

  private panelIsVisible = false;
  private activeUntil = 0;
  private refreshedAt = 0;
  private requests = { sent: 0, shown: 0 };
  private remembered = '';
  private readonly poll = new Poll({
    factory: () => this.refresh(),
    frequency: { interval: INTERVAL_MS, backoff: false },
    standby: () => document.hidden || !this.isWanted()
  });

  constructor(
    readonly server: Server,
    readonly front: Front
  ) {
    super();
    front.changed.connect(this.noteActivity);
    this.noteActivity();
  }

  get kernel(): Kernel.IKernelConnection | null {
    return this.front.view?.sessionContext.session?.kernel ?? null;
  }

  /** Null until the server has answered about this very kernel. */
  get kernelState(): IKernelState | null {
    const state = this.overview?.kernel;
    return state && state.id === this.kernel?.id ? state : null;
  }

  /** After a reload, only the server knows of a cell that is still running. */
  get isBusy(): boolean {
    return this.kernel?.status === 'busy' || !!this.kernelState?.busy;
  }

  /** The GPU processes that the current kernel has started. */
  get started(): IProcess[] {
    const id = this.kernelState?.id;
    return (this.overview?.processes ?? []).filter(each => id && each.started_by_kernel === id);
  }

  /** Why no card can be read, if none can. */
  get cardProblem(): string | null {
    const { problem = null, cards = [] } = this.overview ?? {};
    return (
      problem ?? (cards.every(card => card.free === null) ? (cards[0]?.notes[0] ?? null) : null)
    );
  }

  setPanelVisible(visible: boolean): void {
    this.panelIsVisible = visible;
    void this.poll.refresh();
  }

  changed(): void {
    this.stateChanged.emit();
  }

  async refresh(): Promise<void> {
    const number = ++this.requests.sent;
    const outcome = await this.server.overview(this.kernel?.id).then(
      overview => ({ overview, failure: null }),
      (error: unknown) => ({ overview: this.overview, failure: failureOf(error) })
    );
    this.refreshedAt = Date.now();
    if (number > this.requests.shown) {
      this.requests.shown = number;
      ({ overview: this.overview, failure: this.failure } = outcome);
      this.forgetWhatIsOver();
      void this.refreshHolders();
      this.changed();
    }
  }

  override dispose(): void {
    this.poll.dispose();
    super.dispose();
  }

  /** With the sidebar closed, the status bar needs figures mostly around a running cell. */
  private isWanted(): boolean {
    if (this.panelIsVisible) {
      return true;
    }
    if (!this.hasStatusBar || !this.settings.showInStatusBar || !this.kernel) {
      return false;
    }
    const age = Date.now() - this.refreshedAt;
    if (this.failure || this.overview?.problem) {
      return age > (this.failure?.kind === 'other' ? RETRY_MS : WHILE_IDLE_MS);
    }
    const usesACard = this.kernelState?.bytes !== 0;
    return this.isBusy || Date.now() < this.activeUntil || (usesACard && age > WHILE_IDLE_MS);
  }

  private readonly noteActivity = (): void => {
    this.activeUntil = Date.now() + SETTLE_MS;
    if (this.kernel?.status.endsWith('restarting')) {
      this.memory = {};
    }
    this.changed();
  };

  private forgetWhatIsOver(): void {
    const state = this.kernelState;
    const process = `${state?.id} ${state?.process} ${state?.status} ${state?.pid}`;
    if (process !== this.remembered) {
      this.remembered = process;
      this.memory = {};
    }
  }

  /** Once for each change, and only of an idle kernel, so that none is kept from being culled. */
  private async refreshHolders(): Promise<void> {
    const { kernel, kernelState: state, memory } = this;
    if (!this.panelIsVisible || this.failure || this.pending || this.isBusy) {
      return;
    }
    const isDue = state?.status === 'loaded' && state.holders?.revision !== state.revision;
    if (kernel && isDue && memory.holdersAskedFor !== state.revision) {
      memory.holdersAskedFor = state.revision;
      memory.holdersProblem = await ask(kernel, 'holders').then(() => null, messageOf);
    }
  }
}

function failureOf(error: unknown): Failure {
  const status = statusOf(error);
  const kind = status === 404 ? 'missing' : status === 403 ? 'forbidden' : 'other';
  return { kind, message: messageOf(error) };
}
