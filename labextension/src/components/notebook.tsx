/** The second section: the current notebook or console, with its buttons and any warnings. */
import { NotebookPanel } from '@jupyterlab/notebook';
import * as React from 'react';

import { kernelSize, size, totalBytes } from '../format';
import type { IDiagnosis } from '../server';
import {
  Action,
  COMMANDS,
  Fix,
  type IKernelProps,
  type IProps,
  Note,
  Notes,
  ParkOrResume,
  Section
} from './common';
import { Cells, Holders } from './holders';

// A kernel that has loaded the extension writes its state file well within this time.
const STATE_FILE_DUE_MS = 4000;
const WIDGET = '%gpumem widget';

export function CurrentNotebook(props: IProps): JSX.Element {
  const { model, trans } = props;
  return (
    <Section title={model.views.currentName || trans.__('Notebook')}>
      <Contents {...props} />
    </Section>
  );
}

function Contents(props: IProps): JSX.Element {
  const { model, trans } = props;
  const view = model.views.current;
  const state = model.kernelState;
  if (!view) {
    return <Note text={trans.__('Open a notebook to see its GPU memory.')} />;
  }
  if (!model.kernel) {
    return <Note text={trans.__('No kernel is running here. Start one to see its GPU memory.')} />;
  }
  if (!state) {
    return <Note text={trans.__('Waiting for the kernel…')} />;
  }
  return (
    <>
      <Summary {...props} state={state} view={view} />
      <Details {...props} state={state} view={view} />
    </>
  );
}

function Summary(props: IKernelProps): JSX.Element {
  const { model, trans, run, state } = props;
  const facts = [];
  if (state.bytes === null && !state.reserved) {
    facts.push(trans.__('GPU memory unknown'));
  } else {
    facts.push(trans.__('Uses %1', kernelSize(state, trans)));
  }
  if (model.subprocesses.length > 0) {
    facts.push(trans.__('%1 in subprocesses', size(totalBytes(model.subprocesses))));
  }
  if (state.parked) {
    facts.push(trans.__('%1 parked', size(state.parked)));
  }
  if (state.spilled) {
    facts.push(trans.__('%1 spilled into CPU RAM', size(state.spilled)));
  }
  return (
    <div className="gpumem-summary">
      {state.status !== 'remote' && <div>{facts.join(' · ')}</div>}
      {state.why_unknown && <div className="gpumem-muted">{state.why_unknown}.</div>}
      <div className="gpumem-buttons">
        <Action
          label={trans.__('Clean')}
          title={trans.__('Free the GPU memory that none of your variables uses')}
          disabled={state.status !== 'loaded' || !!model.pending}
          onClick={() => run(COMMANDS.clean)}
        />
        <ParkOrResume {...props} kernel={state} name={model.views.currentName} />
        <Action
          label={trans.__('Release')}
          title={trans.__('Restart or shut down the kernel, to free all of its GPU memory')}
          disabled={!!model.pending}
          onClick={() => run(COMMANDS.release)}
        />
      </div>
    </div>
  );
}

function Details(props: IKernelProps): JSX.Element {
  const { trans, state, view } = props;
  if (state.status === 'loaded') {
    return <Loaded {...props} />;
  }
  if (state.status === 'outdated') {
    const text = trans.__(
      "This kernel's jupyter-gpumem is too old for the sidebar. Upgrade it in the kernel's environment, and restart the kernel."
    );
    return <Note text={text} />;
  }
  const language = view instanceof NotebookPanel ? view.model?.defaultKernelLanguage : null;
  if (language && language !== 'python') {
    return <Note text={trans.__('Details need a Python kernel. Release works on any kernel.')} />;
  }
  if (state.status === 'remote') {
    const text = trans.__(
      'This kernel runs on another machine. To see its GPU memory, run `%1` in a cell.',
      WIDGET
    );
    return <Note text={text} />;
  }
  return <NotLoaded {...props} />;
}

function NotLoaded(props: IProps): JSX.Element {
  const { model, trans, run } = props;
  return (
    <>
      <Note text={loadingAdvice(props)} />
      <Action
        label={trans.__('Load the extension')}
        title="%load_ext jupyter_gpumem"
        disabled={!!model.pending}
        onClick={() => run(COMMANDS.load)}
      />
    </>
  );
}

function loadingAdvice({ model, trans }: IProps): string {
  const attempt = model.processNotes.loadAttempt;
  if (attempt?.error?.name === 'ModuleNotFoundError') {
    return trans.__(
      "jupyter-gpumem is not installed in this kernel's environment. Install it there, and try again."
    );
  }
  if (attempt?.error) {
    return trans.__('The extension did not load: %1', attempt.error.message);
  }
  if (attempt && Date.now() - attempt.at > STATE_FILE_DUE_MS) {
    return trans.__(
      "The extension loaded, but the server cannot see it. The kernel may be on another machine, or unable to write to Jupyter's runtime folder. Run `%1` in a cell instead.",
      WIDGET
    );
  }
  return trans.__('Load the extension in this kernel to see what holds its GPU memory.');
}

function Loaded(props: IKernelProps): JSX.Element {
  const { trans, state } = props;
  const { diagnosis, warning } = state;
  return (
    <>
      {state.notice && <Note text={state.notice} />}
      {state.is_newer && (
        <Note
          text={trans.__(
            "This kernel has a newer jupyter-gpumem than the server, so some details may be missing. Upgrade it in the server's environment, and restart the server."
          )}
        />
      )}
      {state.has_kept && <RestoreOffer {...props} />}
      {diagnosis && <Diagnosis {...props} diagnosis={diagnosis} />}
      {warning && (
        <div className="gpumem-warning" role="status">
          <Notes texts={[warning.headline, ...warning.notes]} />
        </div>
      )}
      <Holders {...props} />
      {state.cells.length > 0 && <Cells {...props} />}
    </>
  );
}

function RestoreOffer({ model, trans, run }: IProps): JSX.Element {
  return (
    <div className="gpumem-buttons">
      <span className="gpumem-details">{trans.__('Kept variables are waiting.')}</span>
      <Action
        label={trans.__('Restore')}
        title={trans.__('Load the variables that were kept when the last kernel was released')}
        disabled={!!model.pending}
        onClick={() => run(COMMANDS.restore)}
      />
    </div>
  );
}

function Diagnosis(props: IKernelProps & { diagnosis: IDiagnosis }): JSX.Element {
  const { trans, diagnosis } = props;
  let heading = trans.__('A GPU error occurred');
  if (diagnosis.cell !== null) {
    heading = trans.__('%1 failed', `In[${diagnosis.cell}]`);
  }
  return (
    <div className="gpumem-diagnosis" role="status">
      <b>{heading}</b>
      <Notes texts={[diagnosis.summary, diagnosis.remedy]} />
      {diagnosis.code && <Fix {...props} code={diagnosis.code} />}
    </div>
  );
}
