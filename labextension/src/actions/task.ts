/** Runs an action from its click to its report, and shows what it is waiting for. */
import { Dialog, type ISessionContext, Notification, showDialog } from '@jupyterlab/apputils';
import { type Kernel, KernelAPI, type ServiceManager } from '@jupyterlab/services';
import type { TranslationBundle } from '@jupyterlab/translation';

import { dialogBody } from '../components/text';
import { asPlainText, messageOf, size } from '../format';
import { ask, type IAnswers, loadExtension, NoReply } from '../kernel';
import type { GpuModel, IProgress } from '../model';
import { type Bytes, type IKeptFile, type IKernelState, type IOverview, statusOf } from '../server';

export const RECHECK_MS = 300;
// A step that takes longer than this gets a notification.
const NOTICEABLE_MS = 700;
const REPORT_MS = 8000;
// A kernel that has loaded the extension writes its state file well within this time.
export const STATE_FILE_DUE_MS = 4000;
// JupyterLab cuts off a longer notification.
const MAX_NOTIFICATION_LENGTH = 140;

/** The kernel that an action applies to, as it was when the target was made. */
export interface ITarget {
  id: string;
  name: string;
  /** A kernel has a context only while its notebook or console is open in this page. */
  context: ISessionContext | undefined;
  /** This is null without our server extension. */
  state: IKernelState | null;
  waiting: IKeptFile[];
}

/** This error ends an action without a message. */
export class Cancelled extends Error {}

/** The kernel's process ended before it answered a request. */
export class KernelDied extends Error {}

export class Task {
  private static readonly running = new Set<Task>();

  /** This heads the dialog that shows an error. */
  failureTitle: string;
  private kernelId: string | null = null;
  private notificationId: string | null = null;
  private notificationTimer = 0;
  private isCancelled = false;
  private ownConnection: Kernel.IKernelConnection | null = null;

  constructor(
    readonly model: GpuModel,
    readonly services: ServiceManager.IManager,
    readonly trans: TranslationBundle
  ) {
    this.failureTitle = trans.__('GPU memory');
  }

  async run(action: (task: Task) => Promise<void>): Promise<void> {
    Task.running.add(this);
    this.showProgress(this.trans.__('Working…'));
    try {
      await action(this);
    } catch (error) {
      if (!(error instanceof Cancelled) && !this.isCancelled) {
        this.inform(this.failureTitle, messageOf(error));
      }
    } finally {
      Task.running.delete(this);
      this.ownConnection?.dispose();
      this.setProgress(null);
    }
    await this.model.refresh();
  }

  /** The kernel is about to be ended, and what else waits for it must not report that as a fault. */
  cancelOthers(): void {
    for (const task of Task.running) {
      if (task !== this && task.kernelId === this.kernelId) {
        task.cancel();
      }
    }
  }

  /** Shows the text in the sidebar. If that is closed, a slow step gets a notification. */
  showProgress(text: string, cancel?: () => void): void {
    this.setProgress({ text, cancel });
    const actions = cancel ? [{ label: this.trans.__('Cancel'), callback: cancel }] : [];
    this.notificationTimer = window.setTimeout(() => {
      if (!this.model.isPanelVisible) {
        this.notificationId = Notification.emit(text, 'in-progress', { autoClose: false, actions });
      }
    }, NOTICEABLE_MS);
  }

  async target(kernelId: string | undefined): Promise<ITarget> {
    if (!kernelId) {
      throw new Error(this.trans.__('Open a notebook with a running kernel first.'));
    }
    this.kernelId = kernelId;
    const context = this.model.views.contextOf(kernelId);
    const overview = await this.overviewOf(kernelId);
    const state = overview?.kernel ?? null;
    const name = state?.path ?? context?.name ?? kernelId;
    const waiting = overview?.kept.filter(file => !file.lost_notebook) ?? [];
    return { id: kernelId, name, context, state, waiting };
  }

  /** Returns null if the server extension is not running, and throws on any other failure. */
  async overviewOf(kernelId: string, notebook?: string): Promise<IOverview | null> {
    try {
      return await this.model.server.overview(kernelId, notebook);
    } catch (error) {
      if (statusOf(error) === 404) {
        return null;
      }
      const message = this.trans.__(
        'The server does not answer (%1). Check that it is running.',
        messageOf(error)
      );
      throw new Error(message, { cause: error });
    }
  }

  async stateOf(kernelId: string): Promise<IKernelState | null> {
    return (await this.overviewOf(kernelId))?.kernel ?? null;
  }

  /** A kernel whose tab is closed gets a connection for as long as the action lasts. */
  async connect({ id, context }: ITarget): Promise<Kernel.IKernelConnection> {
    const existing = context?.session?.kernel ?? this.ownConnection;
    if (existing) {
      return existing;
    }
    const model = await KernelAPI.getKernelModel(id, this.services.serverSettings);
    if (!model) {
      throw new Error(this.trans.__('That kernel is no longer running.'));
    }
    this.ownConnection = this.services.kernels.connectTo({ model, handleComms: false });
    return this.ownConnection;
  }

  /** Waits here, because a request that is queued behind a cell cannot be seen or cancelled. */
  async waitUntilIdle(target: ITarget): Promise<void> {
    let state = target.state;
    if (isBusy(target, state)) {
      this.showProgress(this.trans.__('Waiting for the cell…'), () => this.cancel());
    }
    while (isBusy(target, state) && !this.isCancelled) {
      await pause(RECHECK_MS);
      state = await this.stateOf(target.id);
    }
    const hasRestarted = state?.process !== target.state?.process;
    if (this.isCancelled || hasRestarted) {
      throw new Cancelled();
    }
  }

  /** Makes the kernel ready for requests: it must be idle, and have the extension. */
  async prepare(target: ITarget, progress: string): Promise<void> {
    await this.waitUntilIdle(target);
    this.showProgress(progress);
    await this.loadIfNeeded(target);
  }

  async loadIfNeeded(target: ITarget): Promise<void> {
    let status = target.state?.status;
    if (status === 'unloaded') {
      await this.load(target);
    }
    const deadline = Date.now() + STATE_FILE_DUE_MS;
    while (status === 'unloaded' && Date.now() < deadline) {
      await pause(RECHECK_MS);
      status = (await this.stateOf(target.id))?.status;
    }
    if (status === 'outdated') {
      throw new Error(
        this.trans.__(
          "This kernel's jupyter-gpumem is too old. Upgrade it, and restart the kernel."
        )
      );
    }
  }

  async load(target: ITarget): Promise<void> {
    const { trans } = this;
    const kernel = await this.connect(target);
    if ((await kernel.info).language_info.name !== 'python') {
      throw new Error(trans.__('jupyter-gpumem works only in a Python kernel.'));
    }
    try {
      await this.awaitReply(target, loadExtension(kernel));
    } catch (error) {
      if ((error as Error).name !== 'ModuleNotFoundError') {
        throw error;
      }
      const advice = trans.__(
        "jupyter-gpumem is not installed in this kernel's environment. Install it there, and try again."
      );
      throw new Error(advice, { cause: error });
    }
  }

  async request<Request extends keyof IAnswers>(
    target: ITarget,
    request: Request,
    ...args: string[]
  ): Promise<IAnswers[Request]> {
    return this.awaitReply(target, ask(await this.connect(target), request, ...args));
  }

  /** Shows a dialog whose first button is the default, and ends the action if it is declined. */
  async ask<T>(options: Partial<Dialog.IOptions<T>>): Promise<Dialog.IResult<T>> {
    return this.waitForConsent(showDialog({ defaultButton: 0, ...options }));
  }

  async confirm(title: string, body: Dialog.Body<unknown>, label: string): Promise<void> {
    await this.ask({ title, body, buttons: [Dialog.cancelButton(), Dialog.warnButton({ label })] });
  }

  /** Ends the action if the user declines. */
  async waitForConsent<T>(dialog: Promise<Dialog.IResult<T>>): Promise<Dialog.IResult<T>> {
    this.setProgress({ text: this.trans.__('Waiting for your answer…') });
    const result = await dialog;
    if (!result.button.accept) {
      throw new Cancelled();
    }
    this.showProgress(this.trans.__('Working…'));
    return result;
  }

  describeFreed(bytes: Bytes): string {
    if (bytes === null) {
      return this.trans.__('The GPU driver does not show how much was freed.');
    }
    return this.trans.__('Freed %1 of GPU memory.', size(bytes));
  }

  report(message: string): void {
    if (message.length <= MAX_NOTIFICATION_LENGTH) {
      Notification.info(asPlainText(message), { autoClose: REPORT_MS });
    } else {
      this.inform(this.trans.__('GPU memory'), message);
    }
  }

  private inform(title: string, message: string): void {
    void showDialog({ title, body: dialogBody(message.split('\n')), buttons: [Dialog.okButton()] });
  }

  private cancel(): void {
    this.isCancelled = true;
    this.setProgress(null);
  }

  /** A reply is lost when the kernel ends, and also when its notebook is closed. */
  private async awaitReply<T>(target: ITarget, reply: Promise<T>): Promise<T> {
    try {
      return await reply;
    } catch (error) {
      if (!(error instanceof NoReply)) {
        throw error;
      }
    }
    const before = target.state?.process;
    if (await this.isStillRunning(target.id, before)) {
      throw new Error(
        this.trans.__('The connection to the kernel was lost. The kernel still has its variables.')
      );
    }
    throw new KernelDied(
      this.trans.__('The kernel ended before it answered, and its variables are lost.')
    );
  }

  /** The server tells of a restart a moment before the new process has a pid. */
  private async isStillRunning(kernelId: string, process?: number | null): Promise<boolean> {
    const deadline = Date.now() + STATE_FILE_DUE_MS;
    while (Date.now() < deadline) {
      const state = await this.stateOf(kernelId);
      if (!state || state.process !== process) {
        return false;
      }
      await pause(RECHECK_MS);
    }
    return true;
  }

  /** Changes the sidebar's status line, and removes the notification of the step before. */
  private setProgress(progress: IProgress | null): void {
    this.model.setProgress(this, this.isCancelled ? null : progress);
    window.clearTimeout(this.notificationTimer);
    if (this.notificationId) {
      Notification.dismiss(this.notificationId);
    }
    this.notificationId = null;
  }
}

export function isBusy({ context }: ITarget, state: IKernelState | null): boolean {
  return context?.session?.kernel?.status === 'busy' || !!state?.busy;
}

export function pause(ms: number): Promise<null> {
  return new Promise(resolve => setTimeout(() => resolve(null), ms));
}

/** Gives null if the promise is still pending after this time. */
export function withTimeout<T>(promise: Promise<T>, ms: number): Promise<T | null> {
  return Promise.race([promise, pause(ms)]);
}
