/** The last GPU error, and the Fix button that the sidebar and the cell both have. */
import { NotebookPanel } from '@jupyterlab/notebook';
import * as React from 'react';

import { findCell, goToCell, isAsItRan } from '../cells';
import { lastFix } from '../fixes';
import { cellName } from '../format';
import type { IDiagnosis } from '../server';
import { Action, COMMANDS, type IKernelProps, Insertable, type IProps } from './common';
import { Notes } from './text';

export function Diagnosis(props: IKernelProps & { diagnosis: IDiagnosis }): JSX.Element | null {
  const { trans, view, diagnosis } = props;
  const cell = { count: diagnosis.cell, cell_id: diagnosis.cell_id };
  const isDeleted = view instanceof NotebookPanel && !!cell.cell_id && !findCell(view, cell);
  if (isDeleted) {
    return null;
  }
  return (
    <div className="gpumem-diagnosis" role="status">
      {cell.count === null ? (
        <b>{trans.__('A GPU error occurred')}</b>
      ) : (
        <button className="gpumem-link" onClick={() => goToCell(view, cell)}>
          {trans.__('%1 failed', cellName(cell.count))}
        </button>
      )}
      <Notes texts={[diagnosis.summary, diagnosis.remedy]} />
      {diagnosis.can_be_fixed && <Remedy {...props} />}
    </div>
  );
}

/** A console has no cells to change. */
function Remedy(props: IKernelProps & { diagnosis: IDiagnosis }): JSX.Element {
  const { state, view, diagnosis } = props;
  if (view instanceof NotebookPanel && diagnosis.cell !== null) {
    return <FixButton {...props} kernelId={state.id} count={diagnosis.cell} />;
  }
  return <Insertable {...props} code="%gpumem fix" />;
}

/** After the fix this says what to do next, until its edit is undone. */
export function FixButton(props: IProps & { kernelId: string; count: number }): JSX.Element {
  const { model, trans, run, kernelId, count } = props;
  const done = lastFix(kernelId);
  const notebook = model.views.notebookOf(kernelId);
  const isUndone = !!notebook && !!done?.changed.some(change => isAsItRan(notebook, change));
  if (done?.count === count && !isUndone) {
    return (
      <div className="gpumem-fixed" role="status">
        <Notes texts={[...done.notes, done.nextStep]} />
      </div>
    );
  }
  return (
    <Action
      label={trans.__('Fix')}
      title={trans.__('Show the change, and then free the memory and correct the cell')}
      isPrimary
      disabled={!!model.pending}
      onClick={() => run(COMMANDS.fix, { kernel: kernelId, count })}
    />
  );
}
