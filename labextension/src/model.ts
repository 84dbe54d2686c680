/** Holds what the sidebar and the status bar show, and decides when to fetch it. */
import type { Kernel } from '@jupyterlab/services';
import { VDomModel } from '@jupyterlab/ui-components';
import { Poll } from '@lumino/polling';

import { forgetFix } from './fixes';
import { messageOf } from './format';
import { ask } from './kernel';
import {
  type IGpu,
  type IKeptFile,
  type IKernelState,
  type IOverview,
  type IProcess,
  type Server,
  statusOf
} from './server';
import type { ViewTracker } from './views';

// The server reads the GPUs once a second, so at this interval no figure gets two seconds old.
const POLL_MS = 700;
// A kernel writes its state a moment after a cell ends, so polling goes on for this long.
const AFTER_ACTIVITY_MS = 2500;
const RETRY_MS = 3000;
// An idle kernel's memory can change too, as when it parks itself.
const IDLE_POLL_MS = 30_000;

/** Why the server gave no overview. */
export interface IFailure {
  kind: 'no-extension' | 'forbidden' | 'other';
  message: string;
}

/** These notes are about one process. A restart drops them, although the kernel's id stays. */
export interface IProcessNotes {
  loadAttempt?: { at: number; error?: string };
  /** The holders were last requested for this revision of the kernel's state. */
  requestedRevision?: number;
  holdersError?: string;
}

/** What an action is doing. It has `cancel` only while it can be stopped. */
export interface IProgress {
  text: string;
  cancel?: () => void;
}

export class GpuModel extends VDomModel {
  overview: IOverview | null = null;
  failure: IFailure | null = null;
  processNotes: IProcessNotes = {};
  settings = { showInStatusBar: true, timelineMinutes: 3 };
  hasStatusBar = false;
  isPanelVisible = false;

  private readonly progress = new Map<object, IProgress>();
  private overviewsNotebook = '';
  private activeUntil = 0;
  private refreshedAt = 0;
  private lastRequestSent = 0;
  private lastRequestShown = 0;
  private notedProcess = '';
  private readonly poll = new Poll({
    factory: () => this.refresh(),
    frequency: { interval: POLL_MS, backoff: false },
    standby: () => document.hidden || !this.needsRefresh()
  });

  constructor(
    readonly server: Server,
    readonly views: ViewTracker
  ) {
    super();
    views.changed.connect(this.noteActivity);
    this.noteActivity();
  }

  get kernel(): Kernel.IKernelConnection | null {
    return this.views.current?.sessionContext.session?.kernel ?? null;
  }

  /** This is null until the server has answered about the kernel that is now current. */
  get kernelState(): IKernelState | null {
    const state = this.overview?.kernel;
    if (state && state.id === this.kernel?.id) {
      return state;
    }
    return null;
  }

  /** This is the progress of the newest action, since a Release can start beside another. */
  get pending(): IProgress | undefined {
    return [...this.progress.values()].pop();
  }

  get keptFiles(): IKeptFile[] {
    const isCurrent = this.overviewsNotebook === this.views.currentPath;
    return isCurrent ? (this.overview?.kept ?? []) : [];
  }

  /** After the page is reloaded, only the server knows that a cell is still running. */
  get isBusy(): boolean {
    return this.kernel?.status === 'busy' || !!this.kernelState?.busy;
  }

  get gpus(): IGpu[] {
    return this.overview?.cards ?? [];
  }

  /** These are the GPU processes that the current kernel has started. */
  get subprocesses(): IProcess[] {
    const state = this.kernelState;
    if (!state || !this.overview) {
      return [];
    }
    return this.overview.processes.filter(process => process.started_by_kernel === state.id);
  }

  /** If no GPU at all can be read, this says why. */
  get gpuProblem(): string | null {
    if (this.overview?.problem) {
      return this.overview.problem;
    }
    if (this.gpus.some(gpu => gpu.free !== null)) {
      return null;
    }
    return this.gpus[0]?.notes[0] ?? null;
  }

  /** A note that repeats the problem with the GPUs is left out, because that is shown at the top. */
  isNews(note: string | null): note is string {
    const problem = this.gpuProblem;
    return !!note && !(problem && note.toLowerCase().includes(problem.toLowerCase()));
  }

  setProgress(action: object, progress: IProgress | null): void {
    if (progress) {
      this.progress.set(action, progress);
    } else {
      this.progress.delete(action);
    }
    this.notifyViews();
  }

  setPanelVisible(isVisible: boolean): void {
    this.isPanelVisible = isVisible;
    void this.poll.refresh();
  }

  notifyViews(): void {
    this.stateChanged.emit();
  }

  async refresh(): Promise<void> {
    this.lastRequestSent += 1;
    const request = this.lastRequestSent;
    const notebook = this.views.currentPath;
    let overview: IOverview | null = null;
    let failure: IFailure | null = null;
    try {
      overview = await this.server.overview(this.kernel?.id, notebook);
    } catch (error) {
      failure = failureOf(error);
    }
    this.refreshedAt = Date.now();
    if (request < this.lastRequestShown) {
      return; // The reply to a later request has overtaken this one.
    }
    this.lastRequestShown = request;
    if (overview) {
      this.overview = overview;
      this.overviewsNotebook = notebook;
    }
    this.failure = failure;
    this.dropOutdatedNotes();
    void this.requestHolders();
    this.notifyViews();
  }

  override dispose(): void {
    this.poll.dispose();
    super.dispose();
  }

  /** With the sidebar closed, the status bar needs figures mostly around a running cell. */
  private needsRefresh(): boolean {
    if (this.isPanelVisible) {
      return true;
    }
    if (!this.hasStatusBar || !this.settings.showInStatusBar || !this.kernel) {
      return false;
    }
    const age = Date.now() - this.refreshedAt;
    if (this.failure?.kind === 'other') {
      return age > RETRY_MS;
    }
    if (this.failure || this.overview?.problem) {
      return age > IDLE_POLL_MS;
    }
    if (this.isBusy || Date.now() < this.activeUntil) {
      return true;
    }
    const mayUseAGpu = this.kernelState?.bytes !== 0;
    return mayUseAGpu && age > IDLE_POLL_MS;
  }

  private readonly noteActivity = (): void => {
    this.activeUntil = Date.now() + AFTER_ACTIVITY_MS;
    const status = this.kernel?.status;
    if (status === 'restarting' || status === 'autorestarting') {
      this.processNotes = {};
      forgetFix(this.kernel?.id ?? '');
    }
    this.notifyViews();
  };

  private dropOutdatedNotes(): void {
    const state = this.kernelState;
    const process = `${state?.id} ${state?.process} ${state?.status} ${state?.pid}`;
    if (process !== this.notedProcess) {
      this.notedProcess = process;
      this.processNotes = {};
    }
  }

  /** Asks only once for each change, because every request keeps a kernel from being culled. */
  private async requestHolders(): Promise<void> {
    const { kernel, kernelState: state, processNotes: notes } = this;
    if (!this.isPanelVisible || this.failure || this.pending || this.isBusy) {
      return;
    }
    if (!kernel || state?.status !== 'loaded') {
      return;
    }
    if (state.holders?.revision === state.revision || notes.requestedRevision === state.revision) {
      return;
    }
    notes.requestedRevision = state.revision;
    try {
      await ask(kernel, 'holders');
      notes.holdersError = undefined;
    } catch (error) {
      notes.holdersError = messageOf(error);
    }
  }
}

function failureOf(error: unknown): IFailure {
  const message = messageOf(error);
  switch (statusOf(error)) {
    case 404:
      return { kind: 'no-extension', message };
    case 403:
      return { kind: 'forbidden', message };
    default:
      return { kind: 'other', message };
  }
}
