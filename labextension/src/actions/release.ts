/** Release: asks how to end a kernel, and keeps its variables if that is possible and wanted. */
import { Dialog } from '@jupyterlab/apputils';

import { dialogBody } from '../components/text';
import { describeFile, messageOf, size } from '../format';
import type { IKept } from '../kernel';
import type { Bytes } from '../server';
import { type Ending, endKernel, type IEnded } from './ending';
import { describeRestored } from './kept';
import { describeLosses, type IKeepOffer, offerToKeep } from './offer';
import {
  isBusy,
  type ITarget,
  KernelDied,
  pause,
  RECHECK_MS,
  type Task,
  withTimeout
} from './task';

// Each of these is the longest that the step is waited for.
const HOLDER_SEARCH_MS = 5000;
const RESTART_MS = 120_000;
const NEW_READING_MS = 5000;

interface IChoice {
  ending: Ending;
  keeps: boolean;
}

// Release can start beside any other action, but one dialog of it is enough.
let isAsking = false;

export async function release(task: Task, target: ITarget): Promise<void> {
  if (isAsking) {
    return;
  }
  task.failureTitle = task.trans.__('Could not release %1', target.name);
  let offer: IKeepOffer;
  let choice: IChoice;
  isAsking = true;
  try {
    offer = await offerToKeep(task, await waitForHolderSearch(task, target));
    choice = await askHowToEnd(task, target, offer);
  } finally {
    isAsking = false;
  }

  const now = await task.target(target.id);
  if (now.state?.process !== target.state?.process) {
    throw new Error(task.trans.__('Nothing was done, because the kernel has restarted meanwhile.'));
  }
  if (choice.keeps) {
    await keepAndEnd(task, now, choice.ending, offer.lost);
  } else {
    const { freed, remarks } = await endKernel(task, target.id, choice.ending);
    task.report([task.describeFreed(freed), ...remarks].join(' '));
  }
}

/** The sidebar's own search makes a kernel busy, and that must not cost the user's variables. */
async function waitForHolderSearch(task: Task, target: ITarget): Promise<ITarget> {
  const deadline = Date.now() + HOLDER_SEARCH_MS;
  // The kernel's state file can lag behind the end of a cell, so there is always one more look.
  for (let looks = 0; isBusy(target, target.state) && Date.now() < deadline; looks++) {
    if (target.state?.in_a_cell && looks > 1) {
      break;
    }
    await pause(RECHECK_MS);
    target = await task.target(target.id);
  }
  return target;
}

async function askHowToEnd(task: Task, target: ITarget, offer: IKeepOffer): Promise<IChoice> {
  const { trans } = task;
  const paragraphs = [
    trans.__(
      'This ends its kernel and its worker processes. Jobs that were started with `setsid` keep running.'
    ),
    ...offer.paragraphs
  ];
  for (const file of target.waiting) {
    const earlier = describeFile(file, trans);
    paragraphs.push(trans.__('An earlier file still waits, and will stay. %1', earlier));
  }
  const checkbox = {
    label: trans.__('Keep the variables (otherwise all are lost)'),
    checked: true
  };
  const { button, isChecked } = await task.ask({
    title: trans.__('Release the GPU memory of %1?', target.name),
    body: dialogBody(paragraphs, offer.losses),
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

/** `accepted` names the variables that the user has agreed to lose. */
async function keepAndEnd(
  task: Task,
  target: ITarget,
  ending: Ending,
  accepted: string[]
): Promise<void> {
  const { trans } = task;
  let file: string;
  try {
    file = await keepVariables(task, target, accepted);
  } catch (error) {
    if (error instanceof KernelDied) {
      throw new Error(await explainDeath(task, target), { cause: error });
    }
    throw error;
  }

  try {
    const ended = await endKernel(task, target.id, ending);
    if (ending === 'restart') {
      task.report(await restoreVariables(task, target, file, ended));
    } else {
      const next = trans.__('The variables wait in the sidebar, under Kept variables.');
      task.report([task.describeFreed(ended.freed), ...ended.remarks, next].join(' '));
    }
  } catch (error) {
    let cause = messageOf(error);
    if (error instanceof KernelDied) {
      cause = trans.__('The new kernel ended while it was restoring.');
    }
    const reassurance = trans.__('Your variables are safe in `%1`.', file);
    throw new Error(`${cause} ${reassurance}`, { cause: error });
  }
}

/** Returns the file's path. Asks again if a variable is lost that the user has not accepted. */
async function keepVariables(task: Task, target: ITarget, accepted: string[]): Promise<string> {
  const { trans } = task;
  await task.prepare(target, trans.__('Saving the variables to disk…'));
  const result: IKept = await task.request(target, 'keep');
  if (result.lost.some(loss => !accepted.includes(loss.name))) {
    const title = trans.__('Some variables cannot be kept');
    const body = dialogBody([], describeLosses(task, result));
    try {
      await task.confirm(title, body, trans.__('Release anyway'));
    } catch (cancelled) {
      await task.request(target, 'discard');
      throw cancelled;
    }
  }
  const { is_kept: isCurrent } = await task.request(target, 'is_kept');
  if (!isCurrent) {
    throw new Error(
      trans.__(
        'Nothing was ended, because a cell ran after the variables were saved. Press Release again.'
      )
    );
  }
  return result.kept;
}

/** A file is listed only once it is whole, so a new one has the variables. */
async function explainDeath(task: Task, target: ITarget): Promise<string> {
  const { trans } = task;
  const earlier = new Set(target.waiting.map(file => file.path));
  const overview = await task.overviewOf(target.id, target.state?.path ?? undefined);
  if (overview?.kept.some(file => !file.lost_notebook && !earlier.has(file.path))) {
    return trans.__(
      'The kernel ended after its variables had been saved. They wait in the sidebar, under Kept variables.'
    );
  }
  const loss = trans.__(
    'The kernel ended before its variables had been saved, so they are lost. Run the cells again to make them.'
  );
  if (earlier.size === 0) {
    return loss;
  }
  return `${loss} ${trans.__('What was kept earlier still waits in the sidebar.')}`;
}

/** Returns the report. `old` is the kernel as it was before the restart. */
async function restoreVariables(
  task: Task,
  old: ITarget,
  file: string,
  ended: IEnded
): Promise<string> {
  const { trans } = task;
  task.showProgress(trans.__('Restoring the variables…'));
  const target = await task.target(old.id);
  const loading = task.load(target).then(() => true);
  if (!(await withTimeout(loading, RESTART_MS))) {
    throw new Error(trans.__('The new kernel does not answer.'));
  }
  const restored = [describeRestored(task, await task.request(target, 'restore', file))];
  if (old.state?.parked) {
    const { bytes } = await task.request(target, 'park');
    restored.push(trans.__('%1 is parked again.', size(bytes)));
  }
  const net = describeNet(task, ended.freed, await bytesInUse(task, target));
  return [net, ...ended.remarks, ...restored].join(' ');
}

/** Waits for a reading of the GPUs that was begun after this call. */
async function bytesInUse(task: Task, target: ITarget): Promise<Bytes> {
  const start = Date.now();
  while (Date.now() - start < NEW_READING_MS) {
    const elapsedSeconds = (Date.now() - start) / 1000;
    const overview = await task.overviewOf(target.id);
    if (overview && overview.age < elapsedSeconds) {
      return overview.kernel?.bytes ?? null;
    }
    await pause(RECHECK_MS);
  }
  return null;
}

function describeNet(task: Task, before: Bytes, after: Bytes): string {
  const { trans } = task;
  if (before === null || after === null) {
    return task.describeFreed(null);
  }
  if (after < before) {
    const rest = trans.__('The new kernel uses %1.', size(after));
    return `${task.describeFreed(before - after)} ${rest}`;
  }
  return trans.__(
    'No GPU memory was freed: the old kernel used %1, and the new one uses %2.',
    size(before),
    size(after)
  );
}
