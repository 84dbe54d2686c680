/** Carries out a diagnosis's first remedy, and makes its edits in the notebook's own cells. */
import { Dialog } from '@jupyterlab/apputils';
import type { NotebookPanel } from '@jupyterlab/notebook';
import * as React from 'react';

import { findCell, goToCell, insertCode, isAsItRan } from '../cells';
import { Diffs, Notes } from '../components/text';
import { rememberFix } from '../fixes';
import { cellName, listed } from '../format';
import type { ICellChange, ICorrection } from '../kernel';
import type { ITarget, Task } from './task';

/** `clicked` is the count of the cell whose button was pressed. The palette gives none. */
export async function fix(task: Task, target: ITarget, clicked?: number): Promise<void> {
  const { model, trans } = task;
  const count = clicked ?? target.state?.diagnosis?.cell;
  if (!count) {
    task.report(trans.__('No cell has failed with a GPU error, so there is nothing to fix.'));
    return;
  }
  task.failureTitle = trans.__('Could not fix %1', cellName(count));
  const notebook = model.views.notebookOf(target.id);
  if (!notebook) {
    throw new Error(trans.__('Open the notebook, or run `%1` in a cell.', '%gpumem fix'));
  }

  await task.prepare(target, trans.__('Preparing the fix…'));
  const preview = await task.request(target, 'fix_preview', String(count));
  refuseIfEdited(task, notebook, preview);
  await confirmTheFix(task, count, preview);

  // A cell may have started, or have been edited by a collaborator, while the dialog was open.
  await task.prepare(await task.target(target.id), trans.__('Fixing %1…', cellName(count)));
  refuseIfEdited(task, notebook, preview);
  const result = await task.request(target, 'fix', String(count));
  if (JSON.stringify(result.diffs) !== JSON.stringify(preview.diffs)) {
    await confirmTheMeasuredChange(task, result);
  }

  const { nextStep, changed } = handOver(task, notebook, result);
  rememberFix(target.id, { count, notes: result.notes, nextStep: nextStep.join(' '), changed });
}

function refuseIfEdited({ trans }: Task, notebook: NotebookPanel, { cells }: ICorrection): void {
  const edited = cells.find(change => !isAsItRan(notebook, change));
  if (edited) {
    throw new Error(
      trans.__(
        'Nothing was done, because %1 has been edited or deleted since it ran. To get the corrected code in a new cell, run `%2`.',
        cellName(edited.count),
        '%gpumem fix'
      )
    );
  }
}

async function confirmTheFix(task: Task, count: number, preview: ICorrection): Promise<void> {
  const { trans } = task;
  const effects = [preview.outcome];
  if (preview.edits_a_file) {
    effects.push(trans.__('It changes no file. Make that change yourself.'));
  }
  if (preview.is_partial) {
    effects.push(trans.__('It adds a cell with only what must still run.'));
  }
  effects.push(trans.__('No cell is run. Undo in a cell takes its edit back.'));
  const body = (
    <div className="gpumem-dialog">
      <Notes texts={[preview.remedy]} />
      <Diffs diffs={preview.diffs} />
      {preview.code && <pre className="gpumem-code">{preview.code}</pre>}
      <Notes texts={effects} />
    </div>
  );
  const buttons = [Dialog.cancelButton(), Dialog.okButton({ label: trans.__('Fix') })];
  await task.ask({ title: trans.__('Fix %1?', cellName(count)), body, buttons });
}

/** A new batch size is known only once it has been measured, so the first dialog lacked it. */
async function confirmTheMeasuredChange(task: Task, result: ICorrection): Promise<void> {
  const { trans } = task;
  if (!result.cells.some(isAnEdit)) {
    return;
  }
  const body = (
    <div className="gpumem-dialog">
      <Notes texts={result.notes} />
      <Diffs diffs={result.diffs} />
    </div>
  );
  const buttons = [Dialog.cancelButton(), Dialog.okButton({ label: trans.__('Change the code') })];
  await task.ask({ title: trans.__('Make this change?'), body, buttons });
}

function isAnEdit(change: ICellChange): boolean {
  return change.corrected !== change.as_it_ran;
}

/** Changes the notebook. Returns what the user must do next, and the edits that were made. */
function handOver(
  { trans }: Task,
  notebook: NotebookPanel,
  result: ICorrection
): { nextStep: string[]; changed: ICellChange[] } {
  const { cells } = result;
  const first = cells[0];
  const failed = cells[cells.length - 1];
  if (!first || !failed) {
    const advice = trans.__('The rest is a change that only you can make. %1', result.remedy);
    return { nextStep: [advice], changed: [] };
  }
  const namesOf = (changes: ICellChange[]) =>
    listed(
      changes.map(change => cellName(change.count)),
      trans
    );

  // The user can type while a batch is measured, and that text must not be overwritten.
  const areUntouched = cells.every(change => isAsItRan(notebook, change));
  const changed = areUntouched ? cells.filter(isAnEdit) : [];
  for (const change of changed) {
    findCell(notebook, change)?.model.sharedModel.setSource(change.corrected);
  }

  const nextStep = [];
  if (changed.length > 0) {
    nextStep.push(trans.__('Changed %1.', namesOf(changed)));
  }
  if (areUntouched && !result.is_partial) {
    goToCell(notebook, first);
    nextStep.push(
      result.edits_a_file
        ? trans.__('After that, run %1 again.', namesOf(cells))
        : trans.__('Now run %1 again.', namesOf(cells))
    );
    return { nextStep, changed };
  }
  goToCell(notebook, failed);
  const sources = notebook.content.widgets.map(cell => cell.model.sharedModel.getSource());
  // A fix that was undone and made again has added the cell already.
  if (!sources.includes(result.as_one_cell)) {
    insertCode(notebook, result.as_one_cell);
  }
  const under = cellName(failed.count);
  nextStep.push(trans.__('This time, run the new cell under %1 instead.', under));
  return { nextStep, changed };
}
