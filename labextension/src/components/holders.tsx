/** Two lists about the current kernel: what holds its memory, and what its last cells did. */
import { Notification } from '@jupyterlab/apputils';
import * as React from 'react';

import { goToCell } from '../cells';
import { cellName, deviceName, signedSize, size, totalBytes } from '../format';
import type { ICell, IHolder, IHolders } from '../server';
import { type IKernelProps, Insertable, Section } from './common';
import { Note, Notes, Prose } from './text';

const MAX_HOLDERS = 6;
const MAX_SHARERS = 3;
const MAX_CELLS = 12;
// A smaller holder is listed only if it is the largest.
const MIN_HOLDER_BYTES = 2 ** 20;
const WHY = '%gpumem why';
const NOT_SEARCHED: IHolders = { revision: -1, holders: [], unexplained: 0, complete: true };

export function Holders(props: IKernelProps): JSX.Element {
  const { model, trans, state } = props;
  let search = state.holders ?? NOT_SEARCHED;
  // Until the next search, a list from before an action would contradict the figures above it.
  if ((totalBytes(search.holders) ?? 0) > state.reserved && search.revision !== state.revision) {
    search = NOT_SEARCHED;
  }
  const holders = search.holders.filter(
    (holder, rank) => rank === 0 || holder.bytes >= MIN_HOLDER_BYTES
  );
  const isStale = search.revision !== state.revision || model.isBusy;

  const notes = [];
  if (model.processNotes.holdersError) {
    notes.push(model.processNotes.holdersError);
  } else if (holders.length === 0 && isStale) {
    notes.push(trans.__('The list appears when the kernel is idle.'));
  } else if (holders.length === 0 && search.unexplained === 0) {
    notes.push(trans.__('No tensors are on a GPU.'));
  }
  if (holders.length > MAX_HOLDERS) {
    notes.push(trans.__('Run `%1` for the full list.', WHY));
  }
  if (!search.complete) {
    notes.push(trans.__('The search ran out of time. Run `%1` for a full one.', WHY));
  } else if (search.unexplained > 0) {
    const rest = size(search.unexplained);
    notes.push(trans.__('No Python object holds %1. Run `%2` to see how to free it.', rest, WHY));
  }

  return (
    <Section title={trans.__('What holds the memory')}>
      {holders.length > 0 && state.in_a_cell && (
        <div className="gpumem-muted">{trans.__('Before the running cell:')}</div>
      )}
      <ul className="gpumem-holders" aria-busy={isStale}>
        {holders.slice(0, MAX_HOLDERS).map((holder, rank) => (
          <Holder key={rank} {...props} holder={holder} isExact={search.complete} />
        ))}
      </ul>
      <Notes texts={notes} />
    </Section>
  );
}

function Holder(props: IKernelProps & { holder: IHolder; isExact: boolean }): JSX.Element {
  const { holder, isExact, model, trans } = props;
  const details = [];
  if (model.gpus.length > 1) {
    details.push(deviceName(model.gpus, holder.device));
  }
  if (holder.description) {
    details.push(holder.description);
  }
  if (holder.shared_with.length > 0) {
    details.push(trans.__('shared with %1', holder.shared_with.slice(0, MAX_SHARERS).join(', ')));
  }
  if (holder.origin !== null) {
    details.push(cellName(holder.origin));
  }
  const amount = size(holder.bytes);
  const effect = `${trans.__('It frees %1.', size(holder.frees))} ${holder.advice}`;
  return (
    <li>
      <div className="gpumem-row">
        <code className="gpumem-name" title={holder.path}>
          {holder.path}
        </code>
        <span className="gpumem-size">{isExact ? amount : trans.__('at least %1', amount)}</span>
      </div>
      <div className="gpumem-muted">
        <Prose text={details.join(' · ')} />
      </div>
      {holder.fix && <Insertable {...props} code={holder.fix} effect={effect} />}
      {!holder.fix && <Note text={holder.advice} />}
    </li>
  );
}

/** Lists the newest cell first. The kernel sends only the cells that got a footer. */
export function Cells(props: IKernelProps): JSX.Element {
  const { state, trans } = props;
  const cells = state.cells.slice(-MAX_CELLS).reverse();
  return (
    <Section title={trans.__('Cells')}>
      <div className="gpumem-row gpumem-muted">
        <span className="gpumem-name" />
        <span className="gpumem-column">{trans.__('Change')}</span>
        <span className="gpumem-column">{trans.__('Peak')}</span>
      </div>
      <ul className="gpumem-cells">
        {cells.map((cell, position) => (
          <Cell key={position} {...props} cell={cell} />
        ))}
      </ul>
    </Section>
  );
}

function Cell({ cell, model, view, trans }: IKernelProps & { cell: ICell }): JSX.Element {
  const onClick = () => {
    if (!goToCell(view, cell)) {
      Notification.info(trans.__('That cell is no longer in the notebook.'), { autoClose: 4000 });
    }
  };
  return (
    <li>
      <button title={cell.title} onClick={onClick}>
        <span className="gpumem-row">
          <span className="gpumem-muted">[{cell.count ?? ' '}]</span>
          <code className="gpumem-name">{cell.title}</code>
          {!cell.ok && <span className="gpumem-failed">{trans.__('failed')}</span>}
        </span>
        {cell.devices.map(({ index, allocated_delta, peak }) => (
          <span key={index} className="gpumem-row">
            <span className="gpumem-name gpumem-muted">
              {model.gpus.length > 1 && deviceName(model.gpus, index)}
            </span>
            <span className="gpumem-column">{signedSize(allocated_delta)}</span>
            <span className="gpumem-column gpumem-muted">{size(peak)}</span>
          </span>
        ))}
      </button>
    </li>
  );
}
