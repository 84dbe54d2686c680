/** The first section: where each GPU's memory is, and how much was in use over time. */
import * as React from 'react';

import { gpuName, size, totalBytes } from '../format';
import type { Bytes, IGpu, PartKey } from '../server';
import { type IProps, Section } from './common';
import { Note, Notes } from './text';

// If two readings are further apart than this, no tab was asking in between.
const MAX_GAP_SECONDS = 4;

type IGpuProps = IProps & { gpu: IGpu };

interface IPart {
  key: PartKey | 'started' | 'unknown';
  label: string;
  bytes: Bytes;
}

export function Gpus(props: IProps): JSX.Element {
  const { model, trans } = props;
  const problem = model.gpuProblem;
  return (
    <Section title={trans.__('GPU usage')}>
      {problem && (
        <Note
          text={trans.__(
            'The server cannot read any GPU: %1. Run `gpumem doctor` on its machine.',
            problem
          )}
        />
      )}
      {model.gpus.map(gpu => (
        <Gpu key={gpu.uuid ?? gpu.index} {...props} gpu={gpu} />
      ))}
    </Section>
  );
}

function Gpu(props: IGpuProps): JSX.Element {
  const { gpu, model } = props;
  const notes = gpu.notes.filter(note => model.isNews(note));
  return (
    <div className="gpumem-gpu">
      <div className="gpumem-row">
        <b>{gpuName(gpu)}</b>
        <span className="gpumem-name gpumem-muted" title={gpu.name}>
          {gpu.name}
        </span>
        <span className="gpumem-size">{size(gpu.total)}</span>
      </div>
      <Bar parts={gpu.free === null ? partsWithoutTheDriver(props) : partsOf(props)} />
      {gpu.timeline.length > 0 && <Timeline {...props} />}
      <Notes texts={notes.map(note => `${note}.`)} />
    </div>
  );
}

/** Without the driver's figures, the rest may be free or in use, and must not look like either. */
function partsWithoutTheDriver({ gpu, trans }: IGpuProps): IPart[] {
  const parts: IPart[] = [
    { key: 'allocated', label: trans.__('Tensors'), bytes: gpu.allocated },
    { key: 'cached', label: trans.__('Cache'), bytes: gpu.cached }
  ];
  const known = parts.filter(part => part.bytes);
  const rest = gpu.total === null ? null : gpu.total - (totalBytes(known) ?? 0);
  return [...known, { key: 'unknown', label: trans.__('Unknown'), bytes: rest }];
}

function partsOf({ gpu, model, trans }: IGpuProps): IPart[] {
  let subprocesses = 0;
  let others = gpu.other_processes;
  if (others !== null) {
    const entries = model.subprocesses.filter(process => process.uuid === gpu.uuid);
    // The GPU's figures may be a moment older than the list of processes.
    subprocesses = Math.min(totalBytes(entries) ?? 0, others);
    others -= subprocesses;
  }
  const overheadLabel = gpu.is_split ? trans.__('Overhead') : trans.__('This kernel');
  const parts: IPart[] = [
    { key: 'allocated', label: trans.__('Tensors'), bytes: gpu.allocated },
    { key: 'cached', label: trans.__('Cache'), bytes: gpu.cached },
    { key: 'overhead', label: overheadLabel, bytes: gpu.overhead },
    { key: 'started', label: trans.__('Subprocesses'), bytes: subprocesses },
    { key: 'other_processes', label: trans.__('Others'), bytes: others },
    { key: 'driver', label: trans.__('Driver'), bytes: gpu.driver },
    { key: 'unattributed', label: trans.__('Unattributed'), bytes: gpu.unattributed },
    { key: 'free', label: trans.__('Free'), bytes: gpu.free }
  ];
  return parts.filter(part => part.bytes !== 0 || part.key === 'free');
}

function Bar({ parts }: { parts: IPart[] }): JSX.Element {
  return (
    <>
      <div className="gpumem-bar" aria-hidden>
        {parts.map(({ key, bytes }) => (
          <span
            key={key}
            data-part={key}
            style={{ flexGrow: bytes ?? (key === 'unknown' ? 1 : 0) }}
          />
        ))}
      </div>
      <ul className="gpumem-legend">
        {parts.map(({ key, label, bytes }) => (
          <li key={key} className="gpumem-row">
            <i data-part={key} />
            <span className="gpumem-name">{label}</span>
            <span className="gpumem-size">{size(bytes)}</span>
          </li>
        ))}
      </ul>
    </>
  );
}

/** The background is hatched, and each reading covers it, so a gap cannot pass for an empty GPU. */
function Timeline({ gpu, model, trans }: IGpuProps): JSX.Element {
  const minutes = model.settings.timelineMinutes;
  const seconds = minutes * 60;
  const readings = gpu.timeline.filter(([age]) => age <= seconds);
  const total = gpu.total ?? Math.max(...readings.map(([, used]) => used));

  let watchedPath = '';
  let usedPath = '';
  let watchedSeconds = 0;
  for (const [index, [age, used]] of readings.entries()) {
    const nextAge = readings[index + 1]?.[0] ?? 0;
    const untilNext = age - nextAge;
    const width = untilNext > MAX_GAP_SECONDS ? 1 : untilNext;
    watchedPath += columnPath(seconds - age, width, 1);
    usedPath += columnPath(seconds - age, width, used / total);
    watchedSeconds += width;
  }
  const hasGap = seconds - watchedSeconds > MAX_GAP_SECONDS;

  const label = trans.__('In use, last %1 min', minutes);
  return (
    <figure className="gpumem-timeline">
      <svg viewBox={`0 0 ${seconds} 1`} preserveAspectRatio="none" role="img" aria-label={label}>
        <path className="gpumem-watched" d={watchedPath} />
        <path d={usedPath} />
      </svg>
      <figcaption className="gpumem-row">
        <span className="gpumem-name">{label}</span>
        {hasGap && <i className="gpumem-gap" />}
        {hasGap && trans.__('no data')}
      </figcaption>
    </figure>
  );
}

/** Draws a rectangle that stands on the chart's bottom edge. A height of 1 fills the chart. */
function columnPath(left: number, width: number, height: number): string {
  return `M${left} 1V${1 - height}h${width}V1z`;
}
