/** Restart or shut down a kernel, with its variables kept if it can and the user wants. */
import { Dialog } from '@jupyterlab/apputils';
import { KernelAPI } from '@jupyterlab/services';

import { paragraphs } from '../components/dialog';
import { listed, messageOf, sum } from '../format';
import { ask, type IKept, loadExtension } from '../kernel';
import { type Bytes, type IReleased, statusOf } from '../server';
import { restored } from './kernel';
import { isBusy, type ITarget, LOOK_AGAIN_MS, pause, type Task } from './task';

const PATIENCE_MS = 3000;
const LISTING_HOLDERS_MS = 5000;
const DRIVER_CLEANUP_MS = 8000;
const RESTART_MS = 120_000;

/** What the dialog says of the variables. */
interface IOffer {
  canKeep: boolean;
  words: string[];
  lost: string[];
}

export async function release(task: Task, target: ITarget): Promise<void> {
  const { trans } = task;
  const offer = await offerFor(task, await settled(task, target));
  const { button, isChecked } = await task.ask({
    title: trans.__('Release the GPU memory of %1?', target.name),
    body: paragraphs([
      trans.__('This ends its kernel and its workers. Jobs started with setsid go on.'),
      ...offer.words
    ]),
    checkbox: offer.canKeep ? { label: trans.__('Keep the variables'), checked: true } : null,
    buttons: [
      Dialog.cancelButton(),
      Dialog.warnButton({ label: trans.__('Shut down'), actions: ['shutdown'] }),
      Dialog.warnButton({ label: trans.__('Restart'), actions: ['restart'] })
    ]
  });
  const restarts = button.actions.includes('restart');
  const file = isChecked ? await keep(task, target, offer.lost) : null;
  try {
    const freed = await end(task, await task.target(target.id), restarts);
    if (!file) {
      task.report(freed);
    } else if (restarts) {
      task.report(`${freed} ${await restoreFrom(task, target, file)}`);
    } else {
      task.report(`${freed} ${trans.__('The variables wait for its next kernel.')}`);
    }
  } catch (error) {
    const safe = file ? ` ${trans.__('The variables are kept in %1.', file)}` : '';
    throw new Error(messageOf(error) + safe, { cause: error });
  }
}

/** A kernel is also busy while it lists its holders for the sidebar, which is no reason to lose all. */
async function settled(task: Task, target: ITarget): Promise<ITarget> {
  const deadline = Date.now() + LISTING_HOLDERS_MS;
  while (isBusy(target, target.state) && Date.now() < deadline) {
    await pause(LOOK_AGAIN_MS);
    target = await task.target(target.id);
  }
  return target;
}

async function offerFor(task: Task, target: ITarget): Promise<IOffer> {
  const { trans } = task;
  const refusal = (why: string, what = trans.__('all of its variables')) => ({
    canKeep: false,
    words: [`${trans.__('You lose %1.', what)} ${why}`],
    lost: []
  });
  if (isBusy(target, target.state)) {
    return refusal(trans.__('It is busy. To keep them, wait or interrupt it first.'));
  }
  if (target.state?.status !== 'loaded') {
    return refusal(trans.__('To keep them, load the extension in it first.'));
  }
  task.say(trans.__('Looking through the variables…'));
  const kernel = await task.connection(target);
  if (!target.state.requests?.includes('keep')) {
    const answer = await Promise.race([ask(kernel, 'variables'), pause(PATIENCE_MS)]);
    const why = trans.__('Its jupyter-gpumem is too old to keep them.');
    return answer?.variables.length ? refusal(why, listed(answer.variables, trans)) : refusal(why);
  }
  const preview = ask(kernel, 'keep_preview').catch(messageOf);
  const forecast = await Promise.race([preview, pause(PATIENCE_MS)]);
  if (typeof forecast === 'string') {
    return refusal(forecast);
  }
  if (forecast && !forecast.variables.length) {
    return { canKeep: false, words: [trans.__('It has no variables.')], lost: [] };
  }
  return { canKeep: true, words: wordsFor(task, forecast), lost: namesOfLost(forecast) };
}

function wordsFor({ trans }: Task, forecast: IKept | null): string[] {
  const how = trans.__(
    'Kept variables go to disk, without their autograd graphs. A restart brings them back at once, each tensor to its card; after a shutdown they wait. The file holds their values, secrets included.'
  );
  if (!forecast) {
    return [how, trans.__('If some cannot be kept, you will be asked again.')];
  }
  const lost = namesOfLost(forecast);
  const kept = forecast.variables.filter(name => !lost.includes(name));
  return [how, trans.__('Can be kept: %1.', listed(kept, trans)), ...losses(trans, forecast)];
}

function namesOfLost(result: IKept | null): string[] {
  return (result?.lost ?? []).map(each => each.name);
}

function losses(trans: Task['trans'], { lost }: IKept): string[] {
  return lost.map(({ name, reason }) => trans.__('You lose `%1`: %2.', name, reason));
}

/** Returns the file. `accepted` has the losses that the user has been told of. */
async function keep(task: Task, target: ITarget, accepted: string[]): Promise<string> {
  const { trans } = task;
  task.say(trans.__('Writing the variables to disk…'));
  const kernel = await task.connection(target);
  const result = await ask(kernel, 'keep');
  if (namesOfLost(result).some(name => !accepted.includes(name))) {
    try {
      await task.ask({
        title: trans.__('Some variables cannot be kept'),
        body: paragraphs(losses(trans, result)),
        buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: trans.__('Release anyway') })]
      });
    } catch (cancelled) {
      await ask(kernel, 'discard');
      throw cancelled;
    }
  }
  if (!(await ask(kernel, 'is_kept')).is_kept) {
    throw new Error(
      trans.__('A cell has run since the variables were written. Nothing was ended.')
    );
  }
  return result.kept;
}

/** Says what the card got back and which jobs go on, once the kernel is seen to have gone. */
async function end(task: Task, target: ITarget, restarts: boolean): Promise<string> {
  const { id, context } = target;
  const { model, services, trans } = task;
  task.say(trans.__('Ending the kernel of %1…', target.name));
  const released = await model.server.endDescendants(id).catch((error: unknown) => {
    if (statusOf(error) === 404) {
      return null; // without the server extension, the kernel can still be ended
    }
    throw error;
  });
  // Through an open notebook's own context, or its cells would go on showing [*].
  if (restarts) {
    await (context?.restartKernel() ?? (await task.connection(target)).restart());
  } else {
    await (context?.shutdown() ?? services.kernels.shutdown(id));
  }
  // A context only logs a failure.
  const exists = !!(await KernelAPI.getKernelModel(id, services.serverSettings));
  const process = target.state?.process;
  const isTheSame = restarts ? process && process === (await task.stateOf(id))?.process : exists;
  if (isTheSame) {
    throw new Error(trans.__('The server did not end the kernel. Its log may say why.'));
  }
  const freed = task.freed(released && (await givenBack(task, released)));
  const jobs = (released?.detached ?? []).filter(job => !job.in_kernels_group);
  if (!jobs.length) {
    return freed;
  }
  const names = jobs.map(job => `${job.pid} (${job.command})`);
  return `${freed} ${trans.__('These detached processes go on: %1.', listed(names, trans))}`;
}

/** What the ended processes held, counted once NVML no longer lists them. */
async function givenBack({ model }: Task, { holding }: IReleased): Promise<Bytes> {
  const deadline = Date.now() + DRIVER_CLEANUP_MS;
  for (;;) {
    const stillListed = new Set((await model.server.overview()).processes.map(each => each.pid));
    const gone = holding.filter(each => !stillListed.has(each.pid));
    if (gone.length === holding.length || Date.now() > deadline) {
      return holding.length ? sum(gone.map(each => each.bytes)) : null;
    }
    await pause(LOOK_AGAIN_MS);
  }
}

async function restoreFrom(task: Task, target: ITarget, file: string): Promise<string> {
  task.say(task.trans.__('Restoring the variables…'));
  const kernel = await task.connection(target);
  if (!(await Promise.race([loadExtension(kernel).then(() => true), pause(RESTART_MS)]))) {
    throw new Error(task.trans.__('The new kernel does not answer.'));
  }
  return restored(task, await ask(kernel, 'restore', file));
}
