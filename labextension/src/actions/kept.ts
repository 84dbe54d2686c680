/** Restores or deletes a file of kept variables. */
import { NotebookPanel } from '@jupyterlab/notebook';

import { dialogBody } from '../components/text';
import { describeFile, size } from '../format';
import type { IRestored } from '../kernel';
import type { IKeptFile } from '../server';
import type { ITarget, Task } from './task';

/** Without a path, this takes the notebook's newest waiting file. */
export async function restore(task: Task, kernelId?: string, path?: string): Promise<void> {
  const target = await prepareToRestore(task, kernelId);
  const file = path ?? target.waiting[0]?.path;
  const result = await task.request(target, 'restore', ...(file ? [file] : []));
  task.report(describeRestored(task, result));
}

export async function replace(task: Task, kernelId?: string, path?: string): Promise<void> {
  const { trans } = task;
  const file = await waitingFile(task, kernelId, path);
  const warning = trans.__(
    'Variables in the kernel that have the same names as the kept ones will be overwritten, and their present values lost.'
  );
  const body = dialogBody([describeFile(file, trans), warning]);
  await task.confirm(trans.__('Replace the present variables?'), body, trans.__('Replace'));
  const target = await prepareToRestore(task, kernelId);
  task.report(describeRestored(task, await task.request(target, 'replace', file.path)));
}

export async function discard(task: Task, kernelId?: string, path?: string): Promise<void> {
  const { model, trans } = task;
  const file = await waitingFile(task, kernelId, path);
  const notebook = notebookPath(task, kernelId);
  const warning = trans.__('They have not all been restored, and this cannot be undone.');
  const body = dialogBody([describeFile(file, trans), warning]);
  await task.confirm(trans.__('Delete the kept variables?'), body, trans.__('Delete'));
  await model.server.discard(file.path, notebook, kernelId);
  task.report(trans.__('Deleted the kept variables, which took %1 of disk.', size(file.bytes)));
}

export function describeRestored({ trans }: Task, result: IRestored): string {
  if (result.has_remarks) {
    return result.text;
  }
  return trans._n('Restored %1 variable.', 'Restored %1 variables.', result.restored.length);
}

async function prepareToRestore(task: Task, kernelId?: string): Promise<ITarget> {
  const { trans } = task;
  const target = await task.target(kernelId ?? (await startKernel(task)));
  task.failureTitle = trans.__('Could not restore the variables of %1', target.name);
  await task.prepare(target, trans.__('Restoring the variables…'));
  return target;
}

async function waitingFile(task: Task, kernelId = '', path?: string): Promise<IKeptFile> {
  const { trans } = task;
  const overview = await task.overviewOf(kernelId, notebookPath(task, kernelId));
  const file = overview?.kept.find(file => (path ? file.path === path : !file.lost_notebook));
  if (!file) {
    throw new Error(trans.__('No kept variables are waiting for this notebook.'));
  }
  return file;
}

/** The server knows the notebook of a running kernel. */
function notebookPath({ model }: Task, kernelId?: string): string {
  const isCurrent = !kernelId || kernelId === model.kernel?.id;
  return isCurrent ? model.views.currentPath : '';
}

/** A notebook has no kernel after Shut down. Returns the id of its new one. */
async function startKernel(task: Task): Promise<string | undefined> {
  const view = task.model.views.current;
  if (!(view instanceof NotebookPanel)) {
    return undefined;
  }
  task.showProgress(task.trans.__('Starting a kernel…'));
  const name = view.model?.defaultKernelName || undefined;
  const kernel = await view.sessionContext.changeKernel({ name });
  await kernel?.info;
  return kernel?.id;
}
