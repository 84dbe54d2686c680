/** Runs one action at a time, from its click to its report, and shows what it is waiting for. */
import {
  Dialog,
  type ISessionContext,
  Notification,
  showDialog,
  showErrorMessage
} from '@jupyterlab/apputils';
import { type Kernel, KernelAPI, type ServiceManager } from '@jupyterlab/services';
import type { TranslationBundle } from '@jupyterlab/translation';

import { dialogBody } from '../components/common';
import { messageOf, size } from '../format';
import type { GpuModel } from '../model';
import { type Bytes, type IKernelState, statusOf } from '../server';

export const RECHECK_MS = 300;
// A step that takes longer than this gets a notification.
const NOTICEABLE_MS = 700;
const REPORT_MS = 8000;
// JupyterLab cuts off a longer notification.
const MAX_NOTIFICATION_LENGTH = 140;

/** The kernel that an action applies to. */
export interface ITarget {
  id: string;
  name: string;
  /** A kernel has a context only while its notebook or console is open in this page. */
  context: ISessionContext | undefined;
  /** The server gave this state when the target was made. It is null without our extension. */
  state: IKernelState | null;
}

/** This error ends an action without a message. */
class Cancelled extends Error {}

export class Task {
  private notificationId: string | null = null;
  private notificationTimer = 0;
  private isCancelled = false;
  private ownConnection: Kernel.IKernelConnection | null = null;

  private constructor(
    readonly model: GpuModel,
    readonly services: ServiceManager.IManager,
    readonly trans: TranslationBundle
  ) {}

  static async run(
    model: GpuModel,
    services: ServiceManager.IManager,
    trans: TranslationBundle,
    action: (task: Task) => Promise<void>
  ): Promise<void> {
    if (model.pending) {
      return;
    }
    const task = new Task(model, services, trans);
    task.showProgress(trans.__('Working…'));
    try {
      await action(task);
    } catch (error) {
      if (!(error instanceof Cancelled)) {
        void showErrorMessage(trans.__('GPU memory'), messageOf(error));
      }
    } finally {
      task.ownConnection?.dispose();
      task.setPending(null);
    }
    await model.refresh();
  }

  /** Shows the text in the sidebar. That may be closed, so a slow step also gets a notification. */
  showProgress(text: string, actions: Notification.IAction[] = []): void {
    this.setPending(text);
    this.notificationTimer = window.setTimeout(() => {
      this.notificationId = Notification.emit(text, 'in-progress', { autoClose: false, actions });
    }, NOTICEABLE_MS);
  }

  async target(kernelId: string | undefined): Promise<ITarget> {
    if (!kernelId) {
      throw new Error(this.trans.__('Open a notebook with a running kernel first.'));
    }
    const context = this.model.views.contextOf(kernelId);
    const state = await this.stateOf(kernelId);
    return { id: kernelId, name: state?.path ?? context?.name ?? kernelId, context, state };
  }

  /** Returns null if the server extension is not running, and throws on any other failure. */
  async stateOf(kernelId: string): Promise<IKernelState | null> {
    try {
      return (await this.model.server.overview(kernelId)).kernel;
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
  async connectWhenIdle(target: ITarget, progress: string): Promise<Kernel.IKernelConnection> {
    let state = target.state;
    if (state?.status === 'outdated') {
      throw new Error(
        this.trans.__(
          "This kernel's jupyter-gpumem is too old. Upgrade it, and restart the kernel."
        )
      );
    }
    if (isBusy(target, state)) {
      const cancel = { label: this.trans.__('Cancel'), callback: () => (this.isCancelled = true) };
      this.showProgress(this.trans.__('A cell is running. Waiting for it to end…'), [cancel]);
    }
    while (isBusy(target, state) && !this.isCancelled) {
      await pause(RECHECK_MS);
      state = await this.stateOf(target.id);
    }
    const hasRestarted = state?.process !== target.state?.process;
    if (this.isCancelled || hasRestarted) {
      throw new Cancelled();
    }
    this.showProgress(progress);
    return this.connect(target);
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
    this.setPending(this.trans.__('Waiting for your answer…'));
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
      Notification.info(message, { autoClose: REPORT_MS });
      return;
    }
    void showDialog({
      title: this.trans.__('GPU memory'),
      body: dialogBody(message.split('\n')),
      buttons: [Dialog.okButton()]
    });
  }

  /** Changes the sidebar's status line, and removes the notification of the step before. */
  private setPending(text: string | null): void {
    this.model.pending = text;
    this.model.notifyViews();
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
