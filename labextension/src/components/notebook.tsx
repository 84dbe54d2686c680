/** The sections about the current notebook or console. */
import { NotebookPanel } from '@jupyterlab/notebook';
import * as React from 'react';

import { STATE_FILE_DUE_MS } from '../actions/task';
import { kernelSize, size, totalBytes } from '../format';
import {
  Action,
  canTakeRequests,
  COMMANDS,
  type IKernelProps,
  type IProps,
  ParkOrResume,
  Section
} from './common';
import { Diagnosis } from './diagnosis';
import { Cells, Holders } from './holders';
import { KeptFiles } from './kept';
import { Note, Notes, Prose } from './text';

const WIDGET = '%gpumem widget';

export function CurrentNotebook(props: IProps): JSX.Element {
  const { model, trans } = props;
  const view = model.views.current;
  const state = model.kernelState;
  const name = model.views.currentName;
  return (
    <>
      <Section title={trans.__('This notebook')}>
        {name && <h3 title={name}>{name}</h3>}
        <Contents {...props} />
      </Section>
      <KeptFiles {...props} />
      {view && state?.status === 'loaded' && (
        <>
          <Holders {...props} state={state} view={view} />
          {state.cells.length > 0 && <Cells {...props} state={state} view={view} />}
        </>
      )}
    </>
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
      {state.status !== 'remote' && <Prose text={facts.join(' · ')} />}
      {model.isNews(state.why_unknown) && <div className="gpumem-muted">{state.why_unknown}.</div>}
      <div className="gpumem-buttons">
        <Action
          label={trans.__('Clean')}
          title={trans.__('Free the GPU memory that none of your variables uses')}
          disabled={!canTakeRequests(state) || !!model.pending}
          onClick={() => run(COMMANDS.clean)}
        />
        <ParkOrResume {...props} kernel={state} name={model.views.currentName} />
        <Action
          label={trans.__('Release')}
          title={trans.__('Restart or shut down the kernel, to free all of its GPU memory')}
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
  if (attempt?.error) {
    return trans.__('The extension did not load. %1', attempt.error);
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
  const { model, trans, state } = props;
  const { diagnosis, warning } = state;
  return (
    <>
      {model.isNews(state.notice) && <Note text={state.notice} />}
      {state.is_newer && (
        <Note
          text={trans.__(
            "This kernel has a newer jupyter-gpumem than the server, so some details may be missing. Upgrade it in the server's environment, and restart the server."
          )}
        />
      )}
      {diagnosis && <Diagnosis {...props} diagnosis={diagnosis} />}
      {warning && (
        <div className="gpumem-warning" role="status">
          <Notes texts={[warning.headline, ...warning.notes]} />
        </div>
      )}
    </>
  );
}
