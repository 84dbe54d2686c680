/** End the processes that keep a dead one's memory. */
import { InputDialog } from '@jupyterlab/apputils';

import { listed, processName, size, sum } from '../format';
import type { IProcess } from '../server';
import type { Task } from './task';

export async function endOrphan(task: Task, pid: number | undefined): Promise<void> {
  const { model, trans } = task;
  const { processes } = await model.server.overview();
  const entries = processes.filter(
    each => each.kind === 'orphan' && (pid ?? each.pid) === each.pid
  );
  const sizeOf = (orphan: IProcess) =>
    size(sum(entries.filter(each => each.pid === orphan.pid).map(each => each.bytes)));
  const orphans = new Map(
    entries.map(each => [`${processName(each, trans)} · ${sizeOf(each)} · pid ${each.pid}`, each])
  );
  const items = [...orphans.keys()];
  const question = { title: trans.__('Which orphan?'), items };
  const choice =
    items.length > 1 ? (await task.whileAsking(InputDialog.getItem(question))).value : items[0];
  const orphan = orphans.get(choice ?? '');
  if (!orphan) {
    return task.report(trans.__('There is no orphan on the cards.'));
  }
  const body = trans.__(
    '%1 (pid %2) is dead, but its children keep %3. This ends them (%4), and whatever they are doing is lost.',
    processName(orphan, trans),
    orphan.pid,
    sizeOf(orphan),
    listed(orphan.kept_by.map(String), trans)
  );
  await task.confirm(trans.__('End the orphaned processes?'), body, trans.__('End'));
  const { freed } = await model.server.kill(orphan);
  task.report(
    freed === 0
      ? trans.__('They have ended, but NVML still lists their memory.')
      : task.freed(freed)
  );
}
