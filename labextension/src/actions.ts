/** Clean, Release and End: each asks first, naming what is lost, and then reports. */
import {
  Dialog,
  InputDialog,
  Notification,
  showDialog,
  showErrorMessage
} from '@jupyterlab/apputils';
import type { ISessionContext } from '@jupyterlab/apputils';
import { type Kernel, KernelAPI, type ServiceManager } from '@jupyterlab/services';
import type { TranslationBundle } from '@jupyterlab/translation';

import { messageOf, size, sum } from './format';
import { ask, loadExtension } from './kernel';
import type { GpuModel } from './model';
import type { Bytes, IProcess, IReleased } from './server';

const MOST_NAMES = 20;
const PATIENCE_MS = 1500;
const DRIVER_CLEANUP_MS = 8000;

const pause = (ms: number) => new Promise<null>(resolve => setTimeout(() => resolve(null), ms));

export class Actions {
  constructor(
    private readonly model: GpuModel,
    private readonly services: ServiceManager.IManager,
    private readonly trans: TranslationBundle
  ) {}

  /** Run an action, and show its failure in place of losing it in the console. */
  async guarded(action: Promise<void>): Promise<void> {
    try {
      await action;
    } catch (error) {
      void showErrorMessage(this.trans.__('GPU memory'), messageOf(error));
    }
    await this.model.refresh();
  }

  async load(): Promise<void> {
    const { kernel } = this.model;
    if (kernel) {
      const error = await loadExtension(kernel).then(
        () => undefined,
        (reason: Error) => reason
      );
      this.model.loadAttempt = { kernel: kernel.id, at: Date.now(), error };
    }
  }

  async clean(): Promise<void> {
    const { trans } = this;
    const preview = await ask(this.idleKernel(), 'preview');
    if (!preview.dropped.length && preview.freed === 0) {
      return this.report(
        trans.__('Nothing to clean: your own variables hold all that is allocated.')
      );
    }
    const lost = preview.dropped.length
      ? trans.__('This drops %1.', this.listed(preview.dropped))
      : trans.__("This only empties PyTorch's cache.");
    const body = [
      lost,
      preview.ends_debug ? trans.__('The debugger can then no longer open the last error.') : '',
      trans.__('Your variables stay. The card should get back %1.', size(preview.freed))
    ];
    const kernel = this.model.kernel;
    if (await this.confirm(trans.__('Clean GPU memory?'), body.join(' '), trans.__('Clean'))) {
      const result = await ask(this.idleKernel(kernel), 'clean');
      this.reportFreed(result.freed);
    }
  }

  async release(id: string | undefined): Promise<void> {
    const { model, trans } = this;
    if (!id) {
      throw new Error(trans.__('Open a notebook with a running kernel first.'));
    }
    const context = model.notebooks.find(
      each => each.sessionContext.session?.kernel?.id === id
    )?.sessionContext;
    const name =
      context?.path ??
      model.overview?.processes.find(each => each.kernel?.id === id)?.notebook ??
      id;
    const { button } = await showDialog({
      title: trans.__('Release the GPU memory of %1?', name),
      body: trans.__(
        'This ends its kernel and every process that it started. You lose %1.',
        await this.losses(context)
      ),
      defaultButton: 0,
      buttons: [
        Dialog.cancelButton(),
        Dialog.warnButton({ label: trans.__('Shut down'), actions: ['shutdown'] }),
        Dialog.warnButton({ label: trans.__('Restart'), actions: ['restart'] })
      ]
    });
    if (!button.accept) {
      return;
    }
    // Without the server extension, the kernel can still be ended.
    const released = await model.server.endDescendants(id).catch(() => null);
    // Through an open notebook's own context, or its cells would go on showing [*].
    if (button.actions.includes('restart')) {
      await (context?.restartKernel() ?? KernelAPI.restartKernel(id, this.services.serverSettings));
    } else {
      await (context?.shutdown() ?? this.services.kernels.shutdown(id));
    }
    this.reportFreed(released && (await this.givenBack(released)));
  }

  async endOrphan(pid: number | undefined): Promise<void> {
    const { model, trans } = this;
    await model.refresh();
    const orphans = (model.overview?.processes ?? []).filter(
      each => each.kind === 'orphan' && (pid ?? each.pid) === each.pid
    );
    const orphan = await this.choose(orphans);
    if (!orphan) {
      return;
    }
    const body = trans.__(
      'Process %1 is dead, but its children keep %2. This ends them (%3), and whatever they are doing is lost.',
      orphan.pid,
      size(orphan.bytes),
      this.listed(orphan.kept_by.map(String))
    );
    if (await this.confirm(trans.__('End the orphaned processes?'), body, trans.__('End'))) {
      this.reportFreed((await model.server.kill(orphan)).freed);
    }
  }

  private async choose(orphans: IProcess[]): Promise<IProcess | undefined> {
    const items = [...new Set(orphans.map(each => String(each.pid)))];
    if (!items.length) {
      this.report(this.trans.__('There is no orphan on the cards.'));
    }
    if (items.length <= 1) {
      return orphans[0];
    }
    const { value } = await InputDialog.getItem({ title: this.trans.__('Which orphan?'), items });
    return orphans.find(each => String(each.pid) === value);
  }

  /** A request would wait behind a running cell, and then act on more than was previewed. */
  private idleKernel(kernel = this.model.kernel): Kernel.IKernelConnection {
    if (!kernel) {
      throw new Error(this.trans.__('Open a notebook with a running kernel first.'));
    }
    if (kernel.status === 'busy') {
      throw new Error(this.trans.__('A cell is running. Clean when it has finished, or Release.'));
    }
    return kernel;
  }

  private async losses(context: ISessionContext | undefined): Promise<string> {
    const kernel = context?.session?.kernel;
    const canAnswer =
      kernel?.status === 'idle' &&
      this.model.kernelState?.id === kernel.id &&
      this.model.kernelState.status === 'loaded';
    const answer = canAnswer
      ? await Promise.race([ask(kernel, 'variables').catch(() => null), pause(PATIENCE_MS)])
      : null;
    return answer?.variables.length
      ? this.trans.__('these variables: %1', this.listed(answer.variables))
      : this.trans.__('all of its variables');
  }

  /** What the ended processes held, counted once NVML no longer lists them. */
  private async givenBack({ holding }: IReleased): Promise<Bytes> {
    const deadline = Date.now() + DRIVER_CLEANUP_MS;
    for (;;) {
      const listed = new Set((await this.model.server.overview()).processes.map(each => each.pid));
      const gone = holding.filter(each => !listed.has(each.pid));
      if (gone.length === holding.length || Date.now() > deadline) {
        return holding.length ? sum(gone.map(each => each.bytes)) : null;
      }
      await pause(300);
    }
  }

  private async confirm(title: string, body: string, label: string): Promise<boolean> {
    const buttons = [Dialog.cancelButton(), Dialog.warnButton({ label })];
    return (await showDialog({ title, body, buttons, defaultButton: 0 })).button.accept;
  }

  private listed(names: string[]): string {
    const shown = names.slice(0, MOST_NAMES).join(', ');
    const more = names.length - MOST_NAMES;
    return more > 0 ? this.trans.__('%1 and %2 more', shown, more) : shown;
  }

  private reportFreed(bytes: Bytes): void {
    this.report(
      bytes === null
        ? this.trans.__('Done. NVML does not show how much the card got back.')
        : this.trans.__('The card got back %1.', size(bytes))
    );
  }

  private report(message: string): void {
    Notification.info(message, { autoClose: 8000 });
  }
}
