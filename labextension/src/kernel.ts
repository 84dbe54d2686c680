/** Requests to a kernel. Each one follows a click or a cell, so an idle kernel stays idle. */
import type { Kernel } from '@jupyterlab/services';

import type { ICellReference } from './cells';
import type { Bytes } from './server';

export interface ICleaned {
  freed: Bytes;
  dropped: string[];
  ends_debug: boolean;
}

export interface IKept {
  /** This is the path of the file. */
  kept: string;
  variables: string[];
  lost: { name: string; reason: string }[];
}

export interface IKeepPreview extends IKept {
  kept_names: string[];
}

export interface IDiff {
  place: string;
  lines: string[];
}

export interface ICellChange extends ICellReference {
  as_it_ran: string;
  corrected: string;
}

/** `frontends/ipython/corrections.py` describes these keys. */
export interface ICorrection {
  remedy: string;
  code: string | null;
  outcome: string;
  notes: string[];
  diffs: IDiff[];
  edits_a_file: boolean;
  cells: ICellChange[];
  as_one_cell: string;
  is_partial: boolean;
}

interface IReport {
  /** This is the report that a cell would show. */
  text: string;
}

export interface IRestored extends IReport {
  restored: string[];
  has_remarks: boolean;
}

export interface IAnswers {
  holders: { revision: number };
  preview: ICleaned;
  clean: ICleaned;
  park: IReport & { bytes: number; freed: Bytes; left: object[] };
  resume: IReport;
  keep_preview: IKeepPreview;
  keep: IKept;
  is_kept: { is_kept: boolean };
  discard: { is_kept: boolean };
  restore: IRestored;
  replace: IRestored;
  fix_preview: ICorrection;
  fix: ICorrection;
}

type ExpressionResult =
  | { status: 'ok'; data: { 'application/json'?: { error?: string } } }
  | { status: 'error'; ename: string; evalue: string };

/** The name of this error is that of the Python exception. */
class KernelError extends Error {
  constructor(name: string, message: string) {
    super(message);
    this.name = name;
  }
}

/** The kernel ended, or the connection to it did, before the reply. */
export class NoReply extends Error {}

/** Evaluates Python code without leaving a cell, an output or a stored traceback behind. */
async function evaluate(kernel: Kernel.IKernelConnection, expression: string): Promise<unknown> {
  const request = {
    code: '',
    silent: true,
    stop_on_error: false,
    user_expressions: { expression }
  };
  const { content } = await kernel.requestExecute(request).done.catch((cause: unknown) => {
    throw new NoReply('The kernel did not answer.', { cause });
  });
  if (content.status !== 'ok') {
    throw new KernelError('Aborted', 'The kernel did not run the request. Try again.');
  }
  const result = content.user_expressions.expression as ExpressionResult;
  if (result.status === 'error') {
    throw new KernelError(result.ename, result.evalue);
  }
  const answer = result.data['application/json'];
  if (answer?.error) {
    throw new KernelError('GpumemError', answer.error);
  }
  return answer;
}

export async function ask<Request extends keyof IAnswers>(
  kernel: Kernel.IKernelConnection,
  request: Request,
  ...args: string[]
): Promise<IAnswers[Request]> {
  const literals = [request, ...args].map(word => JSON.stringify(word));
  const expression = `__import__('jupyter_gpumem')._panel(${literals.join(', ')})`;
  return (await evaluate(kernel, expression)) as IAnswers[Request];
}

export async function loadExtension(kernel: Kernel.IKernelConnection): Promise<void> {
  await evaluate(
    kernel,
    "get_ipython().extension_manager.load_extension(__import__('jupyter_gpumem').__name__)"
  );
}
