/** Finds out what a Release could keep, and words that for its dialog. */
import type { ILosses } from '../components/text';
import { listed, messageOf } from '../format';
import type { IKeepPreview, IKept } from '../kernel';
import { isBusy, type ITarget, KernelDied, type Task, withTimeout } from './task';

// A kernel that seems idle may hang, and Release must work on it all the same.
const PREVIEW_MS = 10_000;

export interface IKeepOffer {
  canKeep: boolean;
  paragraphs: string[];
  losses?: ILosses;
  /** The dialog names these variables as ones that cannot be kept. */
  lost: string[];
}

export async function offerToKeep(task: Task, target: ITarget): Promise<IKeepOffer> {
  const { trans } = task;
  const obstacle = whyNotKeep(task, target);
  if (obstacle) {
    return refusal(task, obstacle);
  }
  task.showProgress(trans.__('Checking which variables can be kept…'));
  let preview: IKeepPreview | null;
  try {
    preview = await withTimeout(previewOf(task, target), PREVIEW_MS);
  } catch (error) {
    if (error instanceof KernelDied) {
      throw error;
    }
    return refusal(task, messageOf(error));
  }

  const paragraphs = [
    trans.__(
      'Kept variables are saved to disk, without their autograd graphs. Restart loads them again at once. After Shut down, they wait in the sidebar.'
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
  const losses = describeLosses(task, preview);
  const lost = preview.lost.map(loss => loss.name);
  if (preview.kept_names.length === 0) {
    const nothing = trans.__('None of its variables can be kept.');
    return { canKeep: false, paragraphs: [nothing], losses, lost };
  }
  paragraphs.push(trans.__('These can be kept: %1.', listed(preview.kept_names, trans)));
  return { canKeep: true, paragraphs, losses, lost };
}

export function describeLosses({ trans }: Task, { lost }: IKept): ILosses | undefined {
  if (lost.length === 0) {
    return undefined;
  }
  const heading = trans._n('%1 variable will be lost', '%1 variables will be lost', lost.length);
  const items = lost.map(({ name, reason }) => {
    const withoutFullStop = reason.replace(/\.+$/, '');
    return trans.__('`%1` cannot be kept, because %2.', name, withoutFullStop);
  });
  return { heading, items };
}

async function previewOf(task: Task, target: ITarget): Promise<IKeepPreview> {
  await task.loadIfNeeded(target);
  return task.request(target, 'keep_preview');
}

function whyNotKeep({ trans }: Task, target: ITarget): string | null {
  const status = target.state?.status;
  if (isBusy(target, target.state)) {
    return trans.__('To keep them, first interrupt the running cell or wait for it to end.');
  }
  if (status === 'outdated') {
    return trans.__(
      "This kernel's jupyter-gpumem is too old for the sidebar to keep them, and needs an upgrade. Try `%1` in a cell instead.",
      '%gpumem release --keep'
    );
  }
  if (status !== 'loaded' && status !== 'unloaded') {
    return trans.__('To keep them, run `%1` in a cell instead.', '%gpumem release --keep');
  }
  return null;
}

function refusal({ trans }: Task, reason: string): IKeepOffer {
  const losses = { heading: trans.__('All of its variables will be lost'), items: [reason] };
  return { canKeep: false, paragraphs: [], losses, lost: [] };
}
