/** Restarts or shuts down a kernel, and keeps its variables if that is possible and wanted. */
import { Dialog } from '@jupyterlab/apputils';
import { KernelAPI } from '@jupyterlab/services';

import { dialogBody } from '../components/common';
import { listed, messageOf, totalBytes } from '../format';
import { ask, type IKept, loadExtension } from '../kernel';
import { type Bytes, type IReleased, statusOf } from '../server';
import { describeRestored } from './kernel';
import { isBusy, type ITarget, pause, RECHECK_MS, type Task, withTimeout } from './task';

// Each of these is the longest that the step is waited for.
const HOLDER_SEARCH_MS = 5000;
const PREVIEW_MS = 3000;
const DRIVER_CLEANUP_MS = 8000;
const RESTART_MS = 120_000;

type Ending = 'restart' | 'shutdown';

/** What the dialog says about the variables. */
interface IKeepOffer {
  canKeep: boolean;
  paragraphs: string[];
  /** The paragraphs name these variables as ones that cannot be kept. */
  lost: string[];
}

export async function release(task: Task, target: ITarget): Promise<void> {
  const { trans } = task;
  const offer = await offerToKeep(task, await waitForHolderSearch(task, target));
  const { ending, keeps } = await askHowToEnd(task, target, offer);
  if (!keeps) {
    task.report(await endKernel(task, target.id, ending));
    return;
  }
  const file = await keepVariables(task, target, offer.lost);
  try {
    const sentences = [await endKernel(task, target.id, ending)];
    if (ending === 'restart') {
      sentences.push(await restoreVariables(task, target, file));
    } else {
      sentences.push(trans.__("The notebook's next kernel can restore the variables."));
    }
    task.report(sentences.join(' '));
  } catch (error) {
    const reassurance = trans.__('Your variables are kept in %1.', file);
    throw new Error(`${messageOf(error)} ${reassurance}`, { cause: error });
  }
}

/** The sidebar's own search makes a kernel busy, and that must not cost the user's variables. */
async function waitForHolderSearch(task: Task, target: ITarget): Promise<ITarget> {
  const deadline = Date.now() + HOLDER_SEARCH_MS;
  while (isBusy(target, target.state) && Date.now() < deadline) {
    await pause(RECHECK_MS);
    target = await task.target(target.id);
  }
  return target;
}

async function offerToKeep(task: Task, target: ITarget): Promise<IKeepOffer> {
  const { trans } = task;
  const obstacle = whyNotKeep(task, target);
  if (obstacle) {
    return refusal(task, obstacle);
  }
  task.showProgress(trans.__('Checking which variables can be kept…'));
  const kernel = await task.connect(target);
  let preview: IKept | null;
  try {
    preview = await withTimeout(ask(kernel, 'keep_preview'), PREVIEW_MS);
  } catch (error) {
    return refusal(task, messageOf(error));
  }

  const paragraphs = [
    trans.__(
      'Kept variables are saved to disk, without their autograd graphs. Restart loads them again at once, with each tensor on its GPU. After Shut down, the next kernel can restore them.'
    ),
    trans.__('The file contains their values, including any secrets.')
  ];
  if (!preview) {
    paragraphs.push(trans.__('If some variables cannot be kept, you will be asked again.'));
    return { canKeep: true, paragraphs, lost: [] };
  }
  if (preview.variables.length === 0) {
    return { canKeep: false, paragraphs: [trans.__('The kernel has no variables.')], lost: [] };
  }
  const lost = preview.lost.map(loss => loss.name);
  const kept = preview.variables.filter(name => !lost.includes(name));
  if (kept.length > 0) {
    paragraphs.push(trans.__('These can be kept: %1.', listed(kept, trans)));
  }
  paragraphs.push(...describeLosses(task, preview));
  return { canKeep: true, paragraphs, lost };
}

function whyNotKeep({ trans }: Task, target: ITarget): string | null {
  if (isBusy(target, target.state)) {
    return trans.__('To keep them, first interrupt the running cell or wait for it to end.');
  }
  if (target.state?.status === 'outdated') {
    return trans.__(
      "This kernel's jupyter-gpumem is too old for the sidebar to keep them, and needs an upgrade. Try `%1` in a cell instead.",
      '%gpumem release --keep'
    );
  }
  if (target.state?.status !== 'loaded') {
    return trans.__('To keep them, load the extension in the kernel first.');
  }
  return null;
}

function refusal({ trans }: Task, reason: string): IKeepOffer {
  const loss = trans.__('All of its variables will be lost.');
  return { canKeep: false, paragraphs: [`${loss} ${reason}`], lost: [] };
}

function describeLosses({ trans }: Task, { lost }: IKept): string[] {
  return lost.map(({ name, reason }) => {
    const withoutFullStop = reason.replace(/\.+$/, '');
    return trans.__('`%1` cannot be kept, because %2.', name, withoutFullStop);
  });
}

async function askHowToEnd(
  task: Task,
  target: ITarget,
  offer: IKeepOffer
): Promise<{ ending: Ending; keeps: boolean }> {
  const { trans } = task;
  const effect = trans.__(
    'This ends its kernel and its worker processes. Jobs that were started with `setsid` keep running.'
  );
  const checkbox = { label: trans.__('Keep the variables'), checked: true };
  const { button, isChecked } = await task.ask({
    title: trans.__('Release the GPU memory of %1?', target.name),
    body: dialogBody([effect, ...offer.paragraphs]),
    checkbox: offer.canKeep ? checkbox : null,
    buttons: [
      Dialog.cancelButton(),
      Dialog.warnButton({ label: trans.__('Shut down'), actions: ['shutdown'] }),
      Dialog.warnButton({ label: trans.__('Restart'), actions: ['restart'] })
    ]
  });
  const ending = button.actions.includes('restart') ? 'restart' : 'shutdown';
  return { ending, keeps: !!isChecked };
}

/** Returns the file's path. Asks again if a variable is lost that the user has not accepted. */
async function keepVariables(task: Task, target: ITarget, accepted: string[]): Promise<string> {
  const { trans } = task;
  task.showProgress(trans.__('Saving the variables to disk…'));
  const kernel = await task.connect(target);
  const result = await ask(kernel, 'keep');
  if (result.lost.some(loss => !accepted.includes(loss.name))) {
    const title = trans.__('Some variables cannot be kept');
    const body = dialogBody(describeLosses(task, result));
    try {
      await task.confirm(title, body, trans.__('Release anyway'));
    } catch (cancelled) {
      await ask(kernel, 'discard');
      throw cancelled;
    }
  }
  const { is_kept: isCurrent } = await ask(kernel, 'is_kept');
  if (!isCurrent) {
    throw new Error(
      trans.__(
        'Nothing was ended, because a cell ran after the variables were saved. Press Release again.'
      )
    );
  }
  return result.kept;
}

/** Returns the report, which says what was freed and which processes are still running. */
async function endKernel(task: Task, kernelId: string, ending: Ending): Promise<string> {
  const { trans } = task;
  const target = await task.target(kernelId);
  task.showProgress(trans.__('Ending the kernel of %1…', target.name));
  const released = await endDescendants(task, target);
  const hasEnded =
    ending === 'restart' ? await restart(task, target) : await shutDown(task, target);
  if (!hasEnded) {
    throw new Error(trans.__('The server did not end the kernel. Its log may say why.'));
  }
  if (!released) {
    return task.describeFreed(null);
  }
  const sentences = [task.describeFreed(await waitForFreedBytes(task, released))];
  // Jupyter has just ended the jobs that were in the kernel's process group.
  const jobs = released.detached.filter(job => !job.in_kernels_group);
  if (jobs.length > 0) {
    const names = jobs.map(job => `${job.pid} (${job.command})`);
    sentences.push(trans.__('These detached processes keep running: %1.', listed(names, trans)));
  }
  return sentences.join(' ');
}

/** Returns null without the server extension. The kernel itself can still be ended then. */
async function endDescendants({ model }: Task, target: ITarget): Promise<IReleased | null> {
  try {
    return await model.server.endDescendants(target.id);
  } catch (error) {
    if (statusOf(error) === 404) {
      return null;
    }
    throw error;
  }
}

// An open notebook's kernel is ended through its context, or its cells would go on showing [*].
// A context only logs a failure, so the next two functions check the outcome with the server.

async function restart(task: Task, target: ITarget): Promise<boolean> {
  if (target.context) {
    await target.context.restartKernel();
  } else {
    const kernel = await task.connect(target);
    await kernel.restart();
  }
  // This throws if the server cannot be reached, even where there is no pid to compare.
  await KernelAPI.getKernelModel(target.id, task.services.serverSettings);
  const oldProcess = target.state?.process;
  if (!oldProcess) {
    return true;
  }
  const newState = await task.stateOf(target.id);
  return newState?.process !== oldProcess;
}

async function shutDown({ services }: Task, target: ITarget): Promise<boolean> {
  if (target.context) {
    await target.context.shutdown();
  } else {
    await services.kernels.shutdown(target.id);
  }
  const model = await KernelAPI.getKernelModel(target.id, services.serverSettings);
  return !model;
}

/** Counts a process's memory as freed only once the driver no longer lists the process. */
async function waitForFreedBytes({ model }: Task, { holding }: IReleased): Promise<Bytes> {
  if (holding.length === 0) {
    return null;
  }
  const deadline = Date.now() + DRIVER_CLEANUP_MS;
  while (true) {
    const { processes } = await model.server.overview();
    const stillListed = new Set(processes.map(process => process.pid));
    const gone = holding.filter(process => !stillListed.has(process.pid));
    if (gone.length === holding.length || Date.now() > deadline) {
      return totalBytes(gone);
    }
    await pause(RECHECK_MS);
  }
}

/** Returns the report. */
async function restoreVariables(task: Task, target: ITarget, file: string): Promise<string> {
  task.showProgress(task.trans.__('Restoring the variables…'));
  const kernel = await task.connect(target);
  const loading = loadExtension(kernel).then(() => true);
  const hasLoaded = await withTimeout(loading, RESTART_MS);
  if (!hasLoaded) {
    throw new Error(task.trans.__('The new kernel does not answer.'));
  }
  return describeRestored(task, await ask(kernel, 'restore', file));
}
