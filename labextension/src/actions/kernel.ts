/** The actions that a kernel carries out by itself. */
import { dialogBody } from '../components/text';
import { listed, messageOf, size } from '../format';
import type { ICleaned } from '../kernel';
import type { ITarget, Task } from './task';

/** A failure is only noted here, because the sidebar explains it beside the button. */
export async function load(task: Task, target: ITarget): Promise<void> {
  await task.waitUntilIdle(target);
  task.showProgress(task.trans.__('Loading the extension…'));
  const notes = task.model.processNotes;
  try {
    await task.load(target);
    notes.loadAttempt = { at: Date.now() };
  } catch (error) {
    notes.loadAttempt = { at: Date.now(), error: messageOf(error) };
  }
}

export async function clean(task: Task, target: ITarget): Promise<void> {
  const { trans } = task;
  task.failureTitle = trans.__('Could not clean %1', target.name);
  await task.prepare(target, trans.__('Looking for memory to free…'));
  const preview = await task.request(target, 'preview');
  if (preview.dropped.length === 0 && preview.freed === 0) {
    task.report(trans.__('Nothing to clean: %1.', await whyNothingToClean(task, target)));
    return;
  }
  const question = trans.__('Clean GPU memory?');
  await task.confirm(question, dialogBody([describeCleaning(task, preview)]), trans.__('Clean'));
  // A cell may have started while the dialog was open.
  await task.prepare(await task.target(target.id), trans.__('Cleaning…'));
  const result = await task.request(target, 'clean');
  task.report(task.describeFreed(result.freed));
}

function describeCleaning({ trans }: Task, preview: ICleaned): string {
  const sentences = [];
  if (preview.dropped.length > 0) {
    sentences.push(trans.__('This drops %1.', listed(preview.dropped, trans)));
  } else {
    sentences.push(trans.__("This only empties PyTorch's cache."));
  }
  if (preview.freed !== null) {
    sentences.push(trans.__('It should free %1.', size(preview.freed)));
  }
  sentences.push(trans.__('Your variables stay as they are.'));
  if (preview.ends_debug) {
    sentences.push(trans.__('You will no longer be able to debug the last error.'));
  }
  return sentences.join(' ');
}

async function whyNothingToClean(task: Task, target: ITarget): Promise<string> {
  const { model, trans } = task;
  await model.refresh();
  const state = await task.stateOf(target.id);
  if (state?.reserved) {
    return trans.__('no old output, traceback or cache holds GPU memory that can be freed');
  }
  return model.gpuProblem ?? trans.__('this kernel has no tensors on a GPU');
}

export async function park(task: Task, target: ITarget): Promise<void> {
  const { trans } = task;
  task.failureTitle = trans.__('Could not park %1', target.name);
  await task.prepare(target, trans.__('Parking %1…', target.name));
  const result = await task.request(target, 'park');
  if (result.bytes > 0 && result.left.length === 0) {
    const parked = trans.__('Parked %1.', size(result.bytes));
    task.report(`${parked} ${task.describeFreed(result.freed)}`);
  } else {
    task.report(result.text);
  }
}

export async function resume(task: Task, target: ITarget): Promise<void> {
  task.failureTitle = task.trans.__('Could not resume %1', target.name);
  await task.prepare(target, task.trans.__('Resuming %1…', target.name));
  const result = await task.request(target, 'resume');
  task.report(result.text);
}
