/** One action from its click to its report. There is one at a time, and it says what it waits for. */
import {
  Dialog,
  type ISessionContext,
  Notification,
  showDialog,
  showErrorMessage
} from '@jupyterlab/apputils';
import { type Kernel, KernelAPI, type ServiceManager } from '@jupyterlab/services';
import type { TranslationBundle } from '@jupyterlab/translation';

import { paragraphs } from '../components/dialog';
import { messageOf, size } from '../format';
import type { GpuModel } from '../model';
import { type Bytes, type IKernelState, statusOf } from '../server';

export const LOOK_AGAIN_MS = 300;
const NOTICEABLE_MS = 700;
const LONGEST_NOTIFICATION = 140; // JupyterLab cuts the rest off

export const pause = (ms: number) =>
  new Promise<null>(resolve => setTimeout(() => resolve(null), ms));

/** The kernel that an action is for. */
export interface ITarget {
  id: string;
  name: string;
  /** Of its notebook or console, if that is open here. */
  context: ISessionContext | undefined;
  /** As the action began. Null without the server extension. */
  state: IKernelState | null;
}

class Cancelled extends Error {}

export class Task {
  private notification: string | null = null;
  private timer = 0;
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
    task.say(trans.__('Working…'));
    try {
      await action(task);
    } catch (error) {
      if (!(error instanceof Cancelled)) {
        void showErrorMessage(trans.__('GPU memory'), messageOf(error));
      }
    } finally {
      task.ownConnection?.dispose();
      task.say(null);
    }
    await model.refresh();
  }

  /** In the panel at once, and in a notification if it lasts, since the panel may be closed. */
  say(text: string | null, canCancel = false): void {
    this.model.pending = text;
    this.model.changed();
    this.dismiss();
    if (text) {
      const cancel = { label: this.trans.__('Cancel'), callback: () => (this.isCancelled = true) };
      const options = { autoClose: false as const, actions: canCancel ? [cancel] : [] };
      const notify = () => (this.notification = Notification.emit(text, 'in-progress', options));
      this.timer = window.setTimeout(notify, NOTICEABLE_MS);
    }
  }

  async target(id: string | undefined): Promise<ITarget> {
    if (!id) {
      throw new Error(this.trans.__('Open a notebook with a running kernel first.'));
    }
    const [context, state] = [this.model.front.contextOf(id), await this.stateOf(id)];
    return { id, name: state?.path ?? context?.name ?? id, context, state };
  }

  /** Null without the server extension. Any other failure is raised. */
  async stateOf(id: string): Promise<IKernelState | null> {
    try {
      return (await this.model.server.overview(id)).kernel;
    } catch (error) {
      if (statusOf(error) === 404) {
        return null;
      }
      const problem = this.trans.__('The server does not answer (%1).', messageOf(error));
      throw new Error(problem, { cause: error });
    }
  }

  /** A kernel whose tab is closed gets a connection for as long as the action lasts. */
  async connection({ id, context }: ITarget): Promise<Kernel.IKernelConnection> {
    const open = context?.session?.kernel ?? this.ownConnection;
    const model = open ? null : await KernelAPI.getKernelModel(id, this.services.serverSettings);
    if (model) {
      this.ownConnection = this.services.kernels.connectTo({ model, handleComms: false });
    }
    const kernel = open ?? this.ownConnection;
    if (!kernel) {
      throw new Error(this.trans.__('That kernel has ended.'));
    }
    return kernel;
  }

  /** A request would wait behind a running cell unseen, and could not be taken back. */
  async whenIdle(target: ITarget, doing: string): Promise<Kernel.IKernelConnection> {
    let state = target.state;
    if (isBusy(target, state)) {
      this.say(this.trans.__('A cell is running. Waiting for it to end…'), true);
    }
    while (isBusy(target, state) && !this.isCancelled) {
      await pause(LOOK_AGAIN_MS);
      state = await this.stateOf(target.id);
    }
    if (this.isCancelled || state?.process !== target.state?.process) {
      throw new Cancelled();
    }
    this.say(doing);
    return this.connection(target);
  }

  async ask<T>(options: Partial<Dialog.IOptions<T>>): Promise<Dialog.IResult<T>> {
    return this.whileAsking(showDialog({ defaultButton: 0, ...options }));
  }

  /** Ends the action, in silence, unless the user agrees. */
  async whileAsking<T>(dialog: Promise<Dialog.IResult<T>>): Promise<Dialog.IResult<T>> {
    this.say(this.trans.__('Waiting for your answer…'));
    this.dismiss();
    const result = await dialog;
    if (!result.button.accept) {
      throw new Cancelled();
    }
    this.say(this.trans.__('Working…'));
    return result;
  }

  async confirm(title: string, body: string, label: string): Promise<void> {
    await this.ask({ title, body, buttons: [Dialog.cancelButton(), Dialog.warnButton({ label })] });
  }

  freed(bytes: Bytes): string {
    return bytes === null
      ? this.trans.__('NVML does not show how much the card got back.')
      : this.trans.__('The card got back %1.', size(bytes));
  }

  report(message: string): void {
    if (message.length > LONGEST_NOTIFICATION) {
      const title = this.trans.__('GPU memory');
      void showDialog({
        title,
        body: paragraphs(message.split('\n')),
        buttons: [Dialog.okButton()]
      });
    } else {
      Notification.info(message, { autoClose: 8000 });
    }
  }

  private dismiss(): void {
    window.clearTimeout(this.timer);
    if (this.notification) {
      Notification.dismiss(this.notification);
    }
    this.notification = null;
  }
}

export function isBusy({ context }: ITarget, state: IKernelState | null): boolean {
  return context?.session?.kernel?.status === 'busy' || !!state?.busy;
}
