/** Restarts or shuts down a kernel with its workers, and measures what that has freed. */
import { KernelAPI } from '@jupyterlab/services';

import { listed, totalBytes } from '../format';
import { type Bytes, type IReleased, statusOf } from '../server';
import { type ITarget, pause, RECHECK_MS, type Task } from './task';

// The driver gets this long to drop the entries of the processes that have ended.
const DRIVER_CLEANUP_MS = 8000;

export type Ending = 'restart' | 'shutdown';

export interface IEnded {
  freed: Bytes;
  /** These sentences name the processes that are still running. */
  remarks: string[];
}

export async function endKernel(task: Task, kernelId: string, ending: Ending): Promise<IEnded> {
  const { trans } = task;
  const target = await task.target(kernelId);
  task.showProgress(trans.__('Ending the kernel of %1…', target.name));
  task.cancelOthers();
  const released = await endDescendants(task, target);
  const hasEnded =
    ending === 'restart' ? await restart(task, target) : await shutDown(task, target);
  if (!hasEnded) {
    throw new Error(trans.__('The server did not end the kernel. Its log may say why.'));
  }
  if (!released) {
    return { freed: null, remarks: [] };
  }
  const remarks = [];
  // Jupyter has just ended the jobs that were in the kernel's process group.
  const jobs = released.detached.filter(job => !job.in_kernels_group);
  if (jobs.length > 0) {
    const names = jobs.map(job => `${job.pid} (${job.command})`);
    remarks.push(trans.__('These detached processes keep running: %1.', listed(names, trans)));
  }
  const hadNothing = target.state?.bytes === 0 && released.holding.length === 0;
  return { freed: hadNothing ? 0 : await waitForFreedBytes(task, released), remarks };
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
