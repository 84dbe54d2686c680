/** What holds the current kernel's memory. */
import * as React from 'react';

import { insertCode } from '../cells';
import { nameOfDevice, size } from '../format';
import type { IHolder } from '../server';
import { type IStateProps, Note } from './common';

const MOST_HOLDERS = 6;
const SMALLEST_HOLDER = 2 ** 20;
const WHY = '%gpumem why';

export function Holders(props: IStateProps): JSX.Element {
  const { model, trans, state } = props;
  const { holders: all = [], unexplained = 0, complete = true } = state.holders ?? {};
  const holders = all.filter((holder, i) => !i || holder.bytes >= SMALLEST_HOLDER);
  const isStale = state.holders?.revision !== state.revision || model.isBusy;
  const problem = model.memory.holdersProblem;
  const notes = [
    problem,
    holders.length > MOST_HOLDERS && trans.__('`%1` lists them all.', WHY),
    !complete && trans.__('%1 was not traced in time; `%2` has no limit.', size(unexplained), WHY),
    complete &&
      unexplained > 0 &&
      trans.__('%1 has no Python object; `%2` says what frees it.', size(unexplained), WHY),
    !holders.length && !problem && isStale && trans.__('Listed once the kernel is idle.'),
    !holders.length && !problem && !isStale && !unexplained && trans.__('No tensors on a GPU.')
  ];
  return (
    <>
      <h3>
        {holders.length && model.isBusy
          ? trans.__('Holders, before this cell')
          : trans.__('Holders')}
      </h3>
      <ul className="gpumem-holders" aria-busy={isStale}>
        {holders.slice(0, MOST_HOLDERS).map((holder, i) => (
          <Holder key={i} {...props} holder={holder} isWhole={complete} />
        ))}
      </ul>
      {notes.map(note => note && <Note key={note} text={note} />)}
    </>
  );
}

function Holder(props: IStateProps & { holder: IHolder; isWhole: boolean }): JSX.Element {
  const { holder, isWhole, model, trans } = props;
  const { fix, origin, device, shared_with: shared } = holder;
  const cards = model.overview?.cards ?? [];
  const details = [
    cards.length > 1 && device !== undefined ? nameOfDevice(cards, device) : '',
    holder.description,
    shared.length ? trans.__('shared with %1', shared.slice(0, 3).join(', ')) : '',
    origin === null ? '' : `In[${origin}]`
  ];
  const effect = `${trans.__('Frees %1.', size(holder.frees))} ${holder.advice}`;
  return (
    <li>
      <div className="gpumem-row">
        <code className="gpumem-name" title={holder.path}>
          {holder.path}
        </code>
        <span className="gpumem-size">
          {isWhole ? size(holder.bytes) : trans.__('at least %1', size(holder.bytes))}
        </span>
      </div>
      <div className="gpumem-muted">{details.filter(Boolean).join(' · ')}</div>
      {fix ? <Fix {...props} code={fix} effect={effect} /> : <Note text={holder.advice} />}
    </li>
  );
}

export function Fix(props: IStateProps & { code: string; effect: string }): JSX.Element {
  const { trans, view, code, effect } = props;
  return (
    <button
      className="gpumem-fix"
      title={`${trans.__('Insert as a new cell.')} ${effect}`}
      onClick={() => insertCode(view, code)}
    >
      {code}
    </button>
  );
}
