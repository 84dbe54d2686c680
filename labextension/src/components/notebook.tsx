/** The current notebook or console: its buttons, and what needs the user's attention. */
import { NotebookPanel } from '@jupyterlab/notebook';
import * as React from 'react';

import { kernelSize, size, sum } from '../format';
import { Cells } from './cells';
import {
  Action,
  COMMANDS,
  type IProps,
  type IStateProps,
  Note,
  ParkOrResume,
  Section
} from './common';
import { Fix, Holders } from './holders';

const STATE_FILE_DUE_MS = 4000;

export function CurrentNotebook(props: IProps): JSX.Element {
  const { model, trans } = props;
  const { front, kernel, kernelState: state } = model;
  const { view } = front;
  if (!view || !kernel || !state) {
    const text = !view
      ? trans.__('Open a notebook to see what its cells hold.')
      : kernel
        ? trans.__('Waiting for the kernel…')
        : trans.__('It has no kernel. Start one to see its memory.');
    return (
      <Section title={front.name || trans.__('Notebook')}>
        <Note text={text} />
      </Section>
    );
  }
  const Body = state.status === 'loaded' ? Loaded : NotLoaded;
  return (
    <Section title={front.name}>
      <Summary {...props} state={state} view={view} />
      <Body {...props} state={state} view={view} />
    </Section>
  );
}

function Summary(props: IStateProps): JSX.Element {
  const { model, trans, run, state } = props;
  const jobs = model.started.map(each => each.bytes);
  const facts = [
    state.bytes === null && !state.reserved
      ? trans.__('Its use is unknown')
      : trans.__('Uses %1', kernelSize(state, trans)),
    jobs.length ? trans.__('its jobs %1', size(sum(jobs))) : '',
    state.parked ? trans.__('%1 parked', size(state.parked)) : ''
  ];
  return (
    <div className="gpumem-summary">
      {state.status !== 'remote' && <div>{facts.filter(Boolean).join(' · ')}</div>}
      {state.why_unknown && <div className="gpumem-muted">{state.why_unknown}.</div>}
      <div className="gpumem-buttons">
        <Action
          label={trans.__('Clean')}
          title={trans.__('Drop what none of your variables holds')}
          disabled={state.status !== 'loaded' || !!model.pending}
          onClick={() => run(COMMANDS.clean)}
        />
        <ParkOrResume {...props} kernel={state} name={model.front.name} />
        <Action
          label={trans.__('Release')}
          title={trans.__('Restart or shut down the kernel, to free everything')}
          disabled={!!model.pending}
          onClick={() => run(COMMANDS.release)}
        />
      </div>
    </div>
  );
}

function NotLoaded({ model, trans, run, state, view }: IStateProps): JSX.Element {
  const attempt = model.memory.loadAttempt;
  const language = view instanceof NotebookPanel ? view.model?.defaultKernelLanguage : null;
  if (language && language !== 'python') {
    return (
      <Note text={trans.__('Only Python kernels can be looked into. Release works on any.')} />
    );
  }
  if (state.status === 'remote') {
    return (
      <Note
        text={trans.__('This kernel runs on another host. Run `%1` in a cell.', '%gpumem widget')}
      />
    );
  }
  let text = trans.__(
    'Load the extension in this kernel to see its cells and what holds its memory.'
  );
  if (attempt?.error?.name === 'ModuleNotFoundError') {
    text = trans.__(
      'This kernel runs in another environment. Install jupyter-gpumem there, and load it again.'
    );
  } else if (attempt?.error) {
    text = trans.__('The extension did not load: %1', attempt.error.message);
  } else if (attempt && Date.now() - attempt.at > STATE_FILE_DUE_MS) {
    text = trans.__(
      'The server gets no word from this kernel: it is on another host, or its runtime folder cannot be written. Run `%1` in a cell.',
      '%gpumem widget'
    );
  }
  return (
    <>
      <Note text={text} />
      <Action
        label={trans.__('Load the extension')}
        title="%load_ext jupyter_gpumem"
        disabled={!!model.pending}
        onClick={() => run(COMMANDS.load)}
      />
    </>
  );
}

function Loaded(props: IStateProps): JSX.Element {
  const { model, trans, run, state } = props;
  const { diagnosis, warning } = state;
  return (
    <>
      {state.notice && <Note text={state.notice} />}
      {state.is_newer && (
        <Note
          text={trans.__("The kernel's jupyter-gpumem is newer. Update the server's to see all.")}
        />
      )}
      {state.has_kept && (
        <div className="gpumem-buttons">
          <span className="gpumem-details">{trans.__('Kept variables are waiting.')}</span>
          <Action
            label={trans.__('Restore')}
            title={trans.__('Read back the variables that a release kept')}
            disabled={!!model.pending}
            onClick={() => run(COMMANDS.restore)}
          />
        </div>
      )}
      {diagnosis && (
        <div className="gpumem-diagnosis" role="status">
          <b>
            {diagnosis.cell === null
              ? trans.__('A GPU error')
              : trans.__('%1 failed', `In[${diagnosis.cell}]`)}
          </b>
          <Note text={diagnosis.summary} />
          <Note text={diagnosis.remedy} />
          {diagnosis.code && <Fix {...props} code={diagnosis.code} effect="" />}
        </div>
      )}
      {warning && (
        <div className="gpumem-warning" role="status">
          {[warning.headline, ...warning.notes].map(line => (
            <Note key={line} text={line} />
          ))}
        </div>
      )}
      <Holders {...props} />
      {state.cells.length > 0 && <Cells {...props} />}
    </>
  );
}
