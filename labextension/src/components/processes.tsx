/** Everyone on the cards: a row for each process, with a notebook's jobs under it. */
import type { TranslationBundle } from '@jupyterlab/translation';
import * as React from 'react';

import { cardName, idleFor, processName, size, sum } from '../format';
import type { IKernelSummary, IOverview, IProcess } from '../server';
import { Action, COMMANDS, type IProps, Note, ParkOrResume, Section } from './common';

interface IRow {
  key: string;
  name: string;
  kernel: IKernelSummary | null;
  /** One for each card. A kernel has none if only its jobs are on a card, or NVML cannot name it. */
  entries: IProcess[];
  jobs: IRow[];
}

export function Processes(props: IProps): JSX.Element {
  const { model, trans } = props;
  const rows = model.overview ? rowsOf(model.overview, trans) : [];
  const notes = (model.overview?.notes ?? []).map(note => trans.__('Not shown: %1.', note));
  return (
    <Section title={trans.__('On the cards')}>
      {!rows.length && !notes.length && <Note text={trans.__('NVML lists no process.')} />}
      <ul className="gpumem-processes">
        {rows.map(row => (
          <Row key={row.key} {...props} row={row} />
        ))}
      </ul>
      {notes.map(note => (
        <Note key={note} text={note} />
      ))}
    </Section>
  );
}

function rowsOf({ processes, kernels = [] }: IOverview, trans: TranslationBundle): IRow[] {
  const rows: IRow[] = [];
  const findOrAdd = (among: IRow[], key: string, name: string, kernel: IKernelSummary | null) => {
    const found = among.find(row => row.key === key);
    const row = found ?? { key, name, kernel, entries: [], jobs: [] };
    if (!found) {
      among.push(row);
    }
    return row;
  };
  const rowOf = (kernel: IKernelSummary) =>
    findOrAdd(rows, kernel.id, kernel.path ?? trans.__('A kernel with no notebook'), kernel);
  for (const process of processes) {
    const starter = kernels.find(each => each.id === process.started_by_kernel);
    const among = starter && !process.kernel ? rowOf(starter).jobs : rows;
    const key = process.kernel?.id ?? String(process.pid);
    findOrAdd(among, key, processName(process, trans), process.kernel).entries.push(process);
  }
  kernels.filter(each => each.parked || each.reserved).forEach(rowOf);
  return rows;
}

function Row(props: IProps & { row: IRow }): JSX.Element {
  const { model, trans, run, row } = props;
  const { name, kernel, entries, jobs } = row;
  const [first] = entries;
  const cards = model.overview?.cards ?? [];
  const onCards = entries.map(entry => {
    const card = cardName(
      cards.find(each => each.uuid === entry.uuid) ?? { ...entry, index: null }
    );
    return entries.length > 1 ? `${card}: ${size(entry.bytes)}` : card;
  });
  const details = [
    ...marks(row, trans),
    ...(cards.length > 1 ? onCards : []),
    first && `pid ${first.pid}`
  ];
  const unlisted = kernel?.reserved ? `≥ ${size(kernel.reserved)}` : '';
  return (
    <li data-kind={first?.kind ?? 'kernel'}>
      <div className="gpumem-row">
        <span className="gpumem-name" title={name}>
          {name}
        </span>
        <span className="gpumem-size">
          {first ? size(sum(entries.map(entry => entry.bytes))) : unlisted}
        </span>
      </div>
      <div className="gpumem-buttons">
        <span className="gpumem-details gpumem-muted">{details.filter(Boolean).join(' · ')}</span>
        {kernel && kernel.id !== model.kernel?.id && (
          <span className="gpumem-row">
            <ParkOrResume {...props} kernel={kernel} name={name} />
            <Action
              label={trans.__('Release')}
              title={trans.__('Restart or shut down the kernel of %1', name)}
              disabled={!!model.pending}
              onClick={() => run(COMMANDS.release, { kernel: kernel.id })}
            />
          </span>
        )}
        {first?.kind === 'orphan' && (
          <Action
            label={trans.__('End')}
            title={trans.__('End the processes that keep the memory of %1', name)}
            disabled={!!model.pending}
            onClick={() => run(COMMANDS.end, { pid: first.pid })}
          />
        )}
      </div>
      {jobs.length > 0 && (
        <div className="gpumem-jobs">
          <ul aria-label={trans.__('Started by %1', name)}>
            {jobs.map(job => (
              <Row key={job.key} {...props} row={job} />
            ))}
          </ul>
        </div>
      )}
    </li>
  );
}

function marks({ kernel, entries: [process] }: IRow, trans: TranslationBundle): (string | null)[] {
  if (kernel) {
    return [
      kernel.parked ? trans.__('%1 parked', size(kernel.parked)) : null,
      kernel.closed ? trans.__('tab closed') : null,
      kernel.busy ? trans.__('running') : idleFor(kernel.idle_seconds ?? 0, trans)
    ];
  }
  if (!process) {
    return [];
  }
  const kinds = {
    orphan: trans.__('orphan'),
    kernel: trans.__("another server's kernel"),
    other: process.note
  };
  return [kinds[process.kind], process.mine ? null : process.user];
}
