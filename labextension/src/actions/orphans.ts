/** Ends the children that still hold the GPU memory of a process that has exited. */
import { InputDialog } from '@jupyterlab/apputils';

import { dialogBody } from '../components/text';
import { listed, processName, size, totalBytes } from '../format';
import type { IProcess } from '../server';
import type { Task } from './task';

/** Without a pid, the user chooses among all orphans. */
export async function endOrphan(task: Task, pid: number | undefined): Promise<void> {
  const { model, trans } = task;
  const { processes, problem, notes } = await model.server.overview();
  let entries = processes.filter(process => process.kind === 'orphan');
  if (pid !== undefined) {
    entries = entries.filter(process => process.pid === pid);
  }
  const orphan = await chooseOrphan(task, entries);
  const whyUnknown = problem ?? notes[0];
  if (!orphan && whyUnknown) {
    task.report(trans.__('Whether there are orphaned processes is unknown: %1.', whyUnknown));
    return;
  }
  if (!orphan) {
    task.report(trans.__('No orphaned process holds GPU memory.'));
    return;
  }
  const body = trans.__(
    '%1 (pid %2) has exited, but its child processes still hold %3 of GPU memory. This ends them (%4), and their unsaved work is lost.',
    processName(orphan, trans),
    orphan.pid,
    sizeOnAllGpus(orphan, entries),
    listed(orphan.kept_by.map(String), trans)
  );
  await task.confirm(trans.__('End the orphaned processes?'), dialogBody([body]), trans.__('End'));
  const { freed } = await model.server.kill(orphan);
  if (freed === 0) {
    task.report(trans.__('The processes have ended, but the GPU driver still lists their memory.'));
  } else {
    task.report(task.describeFreed(freed));
  }
}

/** Asks the user only if there is more than one orphan. */
async function chooseOrphan(task: Task, entries: IProcess[]): Promise<IProcess | undefined> {
  const { trans } = task;
  const byLabel = new Map<string, IProcess>();
  for (const entry of entries) {
    const name = processName(entry, trans);
    byLabel.set(`${name} · ${sizeOnAllGpus(entry, entries)} · pid ${entry.pid}`, entry);
  }
  if (byLabel.size <= 1) {
    return entries[0];
  }
  const title = trans.__('Which orphaned process do you want to end?');
  const dialog = InputDialog.getItem({ title, items: [...byLabel.keys()] });
  const { value } = await task.waitForConsent(dialog);
  return byLabel.get(value ?? '');
}

function sizeOnAllGpus(orphan: IProcess, entries: IProcess[]): string {
  return size(totalBytes(entries.filter(entry => entry.pid === orphan.pid)));
}
