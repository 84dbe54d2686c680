/** Requests to a kernel. Each follows a click or a cell of the user's: none is periodic. */
import type { Kernel } from '@jupyterlab/services';

import type { Bytes } from './server';

export interface IReclaimed {
  freed: Bytes;
  allocated_freed: Bytes;
  dropped: string[];
  ends_debug: boolean;
}

export interface IKept {
  kept: string;
  variables: string[];
  lost: { name: string; reason: string }[];
}

/** The report of an action, as a cell would show it. */
export interface IReport {
  text: string;
}

export interface IRestored extends IReport {
  restored: string[];
}

interface IAnswers {
  holders: object;
  preview: IReclaimed;
  clean: IReclaimed;
  variables: { variables: string[] };
  park: IReport & { bytes: number; freed: Bytes; left: object[] };
  resume: IReport;
  keep_preview: IKept;
  keep: IKept;
  is_kept: { is_kept: boolean };
  discard: { is_kept: boolean };
  restore: IRestored;
}

type Expression =
  | { status: 'ok'; data: { 'application/json'?: { error?: string } } }
  | { status: 'error'; ename: string; evalue: string };

export class KernelError extends Error {
  constructor(name: string, message: string) {
    super(message);
    this.name = name;
  }
}

/** Evaluate without a cell, an output or a stored traceback. */
async function evaluate(kernel: Kernel.IKernelConnection, expression: string): Promise<unknown> {
  const request = {
    code: '',
    silent: true,
    stop_on_error: false,
    user_expressions: { expression }
  };
  const { content } = await kernel.requestExecute(request).done;
  if (content.status !== 'ok') {
    throw new KernelError('Aborted', 'The kernel did not run the request.');
  }
  const result = content.user_expressions.expression as Expression;
  if (result.status === 'error') {
    throw new KernelError(result.ename, result.evalue);
  }
  const answer = result.data['application/json'];
  if (answer?.error) {
    throw new KernelError('GpumemError', answer.error);
  }
  return answer;
}

export async function ask<K extends keyof IAnswers>(
  kernel: Kernel.IKernelConnection,
  request: K,
  ...more: string[]
): Promise<IAnswers[K]> {
  const literals = [request, ...more].map(each => JSON.stringify(each)).join(', ');
  return (await evaluate(
    kernel,
    `__import__('jupyter_gpumem')._panel(${literals})`
  )) as IAnswers[K];
}

export async function loadExtension(kernel: Kernel.IKernelConnection): Promise<void> {
  await evaluate(
    kernel,
    "get_ipython().extension_manager.load_extension(__import__('jupyter_gpumem').__name__)"
  );
}
