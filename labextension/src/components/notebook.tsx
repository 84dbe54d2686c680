/** The current notebook: its warning, its holders and its cells. */
import { Notification } from '@jupyterlab/apputils';
import type { NotebookPanel } from '@jupyterlab/notebook';
import * as React from 'react';

import { goToCell, insertCell } from '../cells';
import { signed, size } from '../format';
import type { IHolder, IKernelState } from '../server';
import { Action, COMMANDS, type IProps, Note, Section } from './common';

const MOST_HOLDERS = 6;
const MOST_CELLS = 12;
const SMALLEST_HOLDER = 2 ** 20;
const STATE_FILE_DUE_MS = 4000;

type IStateProps = IProps & { state: IKernelState; notebook: NotebookPanel };

export function CurrentNotebook(props: IProps): JSX.Element {
  const { model, trans, run } = props;
  const { notebook, kernel, kernelState: state } = model;
  if (!notebook || !kernel || !state) {
    const text = !notebook
      ? trans.__('Open a notebook to see what its cells hold.')
      : kernel
        ? trans.__('Waiting for the kernel…')
        : trans.__('This notebook has no kernel. Start one to see its memory.');
    return (
      <Section title={trans.__('Notebook')}>
        <Note text={text} />
      </Section>
    );
  }
  const Body = state.status === 'loaded' ? Loaded : NotLoaded;
  return (
    <Section title={notebook.title.label}>
      <div className="gpumem-row gpumem-summary">
        <span className="gpumem-name">
          {state.status !== 'remote' && trans.__('Uses %1', size(state.bytes))}
        </span>
        <Action
          label={trans.__('Clean')}
          title={trans.__('Drop what none of your variables holds')}
          disabled={state.status !== 'loaded'}
          onClick={() => run(COMMANDS.clean)}
        />
        <Action
          label={trans.__('Release')}
          title={trans.__('Restart or shut down the kernel, to free everything')}
          onClick={() => run(COMMANDS.release)}
        />
      </div>
      <Body {...props} state={state} notebook={notebook} />
    </Section>
  );
}

function NotLoaded({ model, trans, run, state, notebook }: IStateProps): JSX.Element {
  const attempt = model.loadAttempt?.kernel === state.id ? model.loadAttempt : null;
  const language = notebook.model?.defaultKernelLanguage;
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
        onClick={() => run(COMMANDS.load)}
      />
    </>
  );
}

function Loaded(props: IStateProps): JSX.Element {
  const { model, trans, state } = props;
  const holders = (state.holders?.holders ?? []).filter((h, i) => !i || h.bytes >= SMALLEST_HOLDER);
  const isStale = state.holders?.revision !== state.revision || model.kernel?.status === 'busy';
  const unexplained = state.holders?.unexplained ?? 0;
  return (
    <>
      {state.notice && <Note text={state.notice} />}
      {state.is_newer && (
        <Note
          text={trans.__("The kernel's jupyter-gpumem is newer. Update the server's to see all.")}
        />
      )}
      {state.warning && (
        <div className="gpumem-warning" role="status">
          {[state.warning.headline, ...state.warning.notes].map(line => (
            <Note key={line} text={line} />
          ))}
        </div>
      )}
      <h3>{trans.__('Holders')}</h3>
      {model.holdersProblem && <Note text={model.holdersProblem} />}
      <ul className="gpumem-holders" aria-busy={isStale}>
        {holders.slice(0, MOST_HOLDERS).map((holder, i) => (
          <Holder key={i} {...props} holder={holder} />
        ))}
      </ul>
      {holders.length > MOST_HOLDERS && (
        <Note text={trans.__('`%1` lists them all.', '%gpumem why')} />
      )}
      {unexplained > 0 && (
        <Note
          text={trans.__(
            '%1 has no Python object; %2 says what frees it.',
            size(unexplained),
            '%gpumem why'
          )}
        />
      )}
      {!holders.length && !model.holdersProblem && (
        <Note
          text={
            isStale ? trans.__('Listed once the kernel is idle.') : trans.__('No tensors on a GPU.')
          }
        />
      )}
      {state.cells.length > 0 && <Cells {...props} />}
    </>
  );
}

function Holder({ holder, notebook, trans }: IStateProps & { holder: IHolder }): JSX.Element {
  const { fix, origin, shared_with: shared } = holder;
  const details = [
    holder.description,
    shared.length ? trans.__('shared with %1', shared.slice(0, 3).join(', ')) : '',
    origin === null ? '' : `In[${origin}]`
  ];
  return (
    <li>
      <div className="gpumem-row">
        <code className="gpumem-name" title={holder.path}>
          {holder.path}
        </code>
        <span className="gpumem-size">{size(holder.bytes)}</span>
      </div>
      <div className="gpumem-muted">{details.filter(Boolean).join(' · ')}</div>
      {fix ? (
        <button
          className="gpumem-fix"
          title={trans.__('Insert as a new cell. Frees %1. %2', size(holder.frees), holder.advice)}
          onClick={() => insertCell(notebook, fix)}
        >
          {fix}
        </button>
      ) : (
        <Note text={holder.advice} />
      )}
    </li>
  );
}

function Cells({ state, notebook, trans }: IStateProps): JSX.Element {
  const go = (id: string | null) => {
    if (!goToCell(notebook, id)) {
      Notification.info(trans.__('That cell is no longer in the notebook.'), { autoClose: 4000 });
    }
  };
  const rows = state.cells.flatMap(cell => cell.devices.map(device => ({ cell, device })));
  const hasSeveralCards = new Set(rows.map(row => row.device.index)).size > 1;
  return (
    <>
      <h3 className="gpumem-row">
        <span className="gpumem-name">{trans.__('Cells')}</span>
        <span className="gpumem-column">{trans.__('Change')}</span>
        <span className="gpumem-column">{trans.__('Peak')}</span>
      </h3>
      <ul className="gpumem-cells">
        {rows
          .slice(-MOST_CELLS)
          .reverse()
          .map(({ cell, device }, i) => (
            <li key={i}>
              <button className="gpumem-row" title={cell.title} onClick={() => go(cell.cell_id)}>
                <span className={cell.ok ? 'gpumem-muted' : 'gpumem-failed'}>
                  [{cell.count ?? ' '}]{hasSeveralCards && ` GPU ${device.index}`}
                </span>
                <code className="gpumem-name">{cell.title}</code>
                <span className="gpumem-column">{signed(device.allocated_delta)}</span>
                <span className="gpumem-column gpumem-muted">{size(device.peak)}</span>
              </button>
            </li>
          ))}
      </ul>
    </>
  );
}
