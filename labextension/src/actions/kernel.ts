/** The actions that a kernel carries out itself. */
import { listed, size } from '../format';
import { ask, type IRestored, loadExtension } from '../kernel';
import type { ITarget, Task } from './task';

export async function load(task: Task, target: ITarget): Promise<void> {
  const kernel = await task.whenIdle(target, task.trans.__('Loading the extension…'));
  const { memory } = task.model;
  const error = await loadExtension(kernel).then(
    () => undefined,
    (reason: Error) => reason
  );
  memory.loadAttempt = { at: Date.now(), error };
}

export async function clean(task: Task, target: ITarget): Promise<void> {
  const { trans } = task;
  const preview = await ask(await task.whenIdle(target, trans.__('Looking…')), 'preview');
  if (!preview.dropped.length && preview.freed === 0) {
    return task.report(trans.__('Nothing to clean: %1.', await whyNothing(task, target)));
  }
  const body = [
    preview.dropped.length
      ? trans.__('This drops %1.', listed(preview.dropped, trans))
      : trans.__("This only empties PyTorch's cache."),
    preview.ends_debug ? trans.__('The debugger can then no longer open the last error.') : '',
    trans.__('Your variables stay. The card should get back %1.', size(preview.freed))
  ];
  await task.confirm(trans.__('Clean GPU memory?'), body.join(' '), trans.__('Clean'));
  const kernel = await task.whenIdle(await task.target(target.id), trans.__('Cleaning…'));
  task.report(task.freed((await ask(kernel, 'clean')).freed));
}

async function whyNothing(task: Task, { id }: ITarget): Promise<string> {
  const { model, trans } = task;
  await model.refresh();
  const state = await task.stateOf(id);
  if (state?.reserved) {
    return trans.__('no hidden reference or cache holds any of it');
  }
  return model.cardProblem ?? trans.__('this kernel has no tensors on a GPU');
}

export async function park(task: Task, target: ITarget): Promise<void> {
  const { trans } = task;
  const result = await ask(
    await task.whenIdle(target, trans.__('Parking %1…', target.name)),
    'park'
  );
  const inBrief = `${trans.__('Parked %1.', size(result.bytes))} ${task.freed(result.freed)}`;
  task.report(result.bytes && !result.left.length ? inBrief : result.text);
}

export async function resume(task: Task, target: ITarget): Promise<void> {
  const kernel = await task.whenIdle(target, task.trans.__('Resuming %1…', target.name));
  task.report((await ask(kernel, 'resume')).text);
}

export async function restore(task: Task, target: ITarget): Promise<void> {
  const kernel = await task.whenIdle(target, task.trans.__('Restoring the variables…'));
  task.report(restored(task, await ask(kernel, 'restore')));
}

/** The whole report, unless it has nothing but the names and the file. */
export function restored(task: Task, result: IRestored): string {
  const hasRemarks = result.text.split('\n').length > 2;
  const count = result.restored.length;
  return hasRemarks
    ? result.text
    : task.trans._n('Restored %1 variable.', 'Restored %1 variables.', count);
}
