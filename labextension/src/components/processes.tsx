/** The last section: a row for each GPU process, with a notebook's subprocesses under it. */
import type { TranslationBundle } from '@jupyterlab/translation';
import * as React from 'react';

import { gpuName, idleFor, processName, size, totalBytes } from '../format';
import type { IGpu, IKernelSummary, IOverview, IProcess } from '../server';
import { Action, COMMANDS, type IProps, ParkOrResume, Section } from './common';
import { Notes, Prose } from './text';

interface IRow {
  key: string;
  name: string;
  kernel: IKernelSummary | null;
  /** There is one entry for each GPU. A kernel that the driver does not list has none. */
  entries: IProcess[];
  subprocesses: IRow[];
}

type IRowProps = IProps & { row: IRow };

export function Processes(props: IProps & { overview: IOverview }): JSX.Element {
  const { overview, trans } = props;
  const rows = rowsOf(overview, trans);
  const notes = overview.notes.map(note => trans.__('Some processes may be missing: %1.', note));
  if (rows.length === 0 && notes.length === 0) {
    notes.push(trans.__('The GPU driver lists no processes.'));
  }
  return (
    <Section title={trans.__('GPU processes')}>
      <ul className="gpumem-processes">
        {rows.map(row => (
          <Row key={row.key} {...props} row={row} />
        ))}
      </ul>
      <Notes texts={notes} />
    </Section>
  );
}

function rowsOf({ processes, kernels }: IOverview, trans: TranslationBundle): IRow[] {
  const rows: IRow[] = [];
  const rowOfKernel = (kernel: IKernelSummary) =>
    findOrAddRow(rows, kernel.id, kernel.path ?? trans.__('A kernel with no notebook'), kernel);

  for (const process of processes) {
    const starter = kernels.find(kernel => kernel.id === process.started_by_kernel);
    let siblings = rows;
    if (starter && !process.kernel) {
      siblings = rowOfKernel(starter).subprocesses;
    }
    const key = process.kernel?.id ?? String(process.pid);
    const row = findOrAddRow(siblings, key, processName(process, trans), process.kernel);
    row.entries.push(process);
  }
  // A kernel that has tensors gets a row even if the driver does not list it.
  for (const kernel of kernels) {
    if (kernel.parked || kernel.spilled || kernel.reserved) {
      rowOfKernel(kernel);
    }
  }
  return rows;
}

function findOrAddRow(
  rows: IRow[],
  key: string,
  name: string,
  kernel: IKernelSummary | null
): IRow {
  let row = rows.find(row => row.key === key);
  if (!row) {
    row = { key, name, kernel, entries: [], subprocesses: [] };
    rows.push(row);
  }
  return row;
}

function Row(props: IRowProps): JSX.Element {
  const { trans, row } = props;
  return (
    <li data-kind={row.entries[0]?.kind ?? 'kernel'}>
      <div className="gpumem-row">
        <span className="gpumem-name" title={row.name}>
          {row.name}
        </span>
        <span className="gpumem-size">{sizeOf(row)}</span>
      </div>
      <div className="gpumem-buttons">
        <span className="gpumem-details gpumem-muted">
          <Prose text={detailsOf(props).join(' · ')} />
        </span>
        <Buttons {...props} />
      </div>
      {row.subprocesses.length > 0 && (
        <div className="gpumem-jobs">
          <ul aria-label={trans.__('Started by %1', row.name)}>
            {row.subprocesses.map(subprocess => (
              <Row key={subprocess.key} {...props} row={subprocess} />
            ))}
          </ul>
        </div>
      )}
    </li>
  );
}

/** The current kernel gets no buttons here, because its own section has them. */
function Buttons(props: IRowProps): JSX.Element | null {
  const { model, trans, run } = props;
  const { name, kernel, entries } = props.row;
  if (kernel && kernel.id !== model.kernel?.id) {
    return (
      <span className="gpumem-row">
        <ParkOrResume {...props} kernel={kernel} name={name} />
        <Action
          label={trans.__('Release')}
          title={trans.__('Restart or shut down the kernel of %1', name)}
          onClick={() => run(COMMANDS.release, { kernel: kernel.id })}
        />
      </span>
    );
  }
  const process = entries[0];
  if (process?.kind === 'orphan') {
    return (
      <Action
        label={trans.__('End')}
        title={trans.__('End the child processes that still hold the GPU memory of %1', name)}
        disabled={!!model.pending}
        onClick={() => run(COMMANDS.end, { pid: process.pid })}
      />
    );
  }
  return null;
}

function sizeOf({ entries, kernel }: IRow): string {
  if (entries.length > 0) {
    return size(totalBytes(entries));
  }
  if (kernel?.reserved) {
    return `≥ ${size(kernel.reserved)}`;
  }
  return '';
}

function detailsOf({ model, trans, row }: IRowProps): string[] {
  const process = row.entries[0];
  const details = [];
  if (row.kernel) {
    details.push(...describeKernel(row.kernel, trans));
  } else if (process) {
    details.push(...describeProcess(process, trans));
  }
  if (model.gpus.length > 1) {
    details.push(...describeGpus(row.entries, model.gpus));
  }
  if (process) {
    details.push(`pid ${process.pid}`);
  }
  return details;
}

function describeKernel(kernel: IKernelSummary, trans: TranslationBundle): string[] {
  const details = [];
  if (kernel.parked) {
    details.push(trans.__('%1 parked', size(kernel.parked)));
  }
  if (kernel.spilled) {
    details.push(trans.__('%1 spilled', size(kernel.spilled)));
  }
  if (kernel.closed) {
    details.push(trans.__('tab closed'));
  }
  details.push(kernel.busy ? trans.__('running') : idleFor(kernel.idle_seconds, trans));
  return details;
}

function describeProcess(process: IProcess, trans: TranslationBundle): string[] {
  const details = [];
  if (process.kind === 'orphan') {
    details.push(trans.__('orphan'));
  } else if (process.kind === 'kernel') {
    details.push(trans.__("another server's kernel"));
  } else if (process.note) {
    details.push(process.note);
  }
  if (!process.mine && process.user) {
    details.push(process.user);
  }
  return details;
}

/** Names the GPUs that a process uses. If there are several, each also gets its share. */
function describeGpus(entries: IProcess[], gpus: IGpu[]): string[] {
  return entries.map(entry => {
    const gpu = gpus.find(gpu => gpu.uuid === entry.uuid);
    const name = gpuName(gpu ?? { index: null, nvml_index: entry.nvml_index });
    return entries.length > 1 ? `${name}: ${size(entry.bytes)}` : name;
  });
}
