/** Each card's account as a bar, and its timeline. */
import type { TranslationBundle } from '@jupyterlab/translation';
import * as React from 'react';

import { cardName, size, sum } from '../format';
import type { GpuModel } from '../model';
import type { Bytes, ICard, PartKey } from '../server';
import { type IProps, Note, Section } from './common';

const LONGEST_GAP = 4; // seconds between readings; over it, nobody was watching

type Part = { key: PartKey | 'started'; label: string; bytes: Bytes };

export function Cards({ model, trans }: IProps): JSX.Element {
  const { cards = [], problem = null } = model.overview ?? {};
  const minutes = model.settings.timelineMinutes;
  return (
    <Section title={trans.__('Cards')}>
      {problem && (
        <Note
          text={trans.__(
            'The server cannot read any card: %1. Run `gpumem doctor` on its machine.',
            problem
          )}
        />
      )}
      {cards.map(card => (
        <div className="gpumem-card" key={card.uuid ?? card.index}>
          <div className="gpumem-row">
            <b>{cardName(card)}</b>
            <span className="gpumem-name gpumem-muted" title={card.name}>
              {card.name}
            </span>
            <span className="gpumem-size">{size(card.total)}</span>
          </div>
          <Account parts={partsOf(card, model, trans)} />
          {card.timeline.length > 0 && (
            <Timeline
              card={card}
              seconds={minutes * 60}
              label={trans.__('In use, last %1 min', minutes)}
              gapLabel={trans.__('not watched')}
            />
          )}
          {card.notes.map(note => (
            <Note key={note} text={`${note}.`} />
          ))}
        </div>
      ))}
    </Section>
  );
}

function partsOf(card: ICard, model: GpuModel, trans: TranslationBundle): Part[] {
  const isSplit = card.is_split ?? model.kernelState?.status === 'loaded';
  const started = sum(
    model.started.filter(each => each.uuid === card.uuid).map(each => each.bytes)
  );
  // The account may be a moment older than the list of processes.
  const ours = Math.min(started ?? 0, card.other_processes ?? 0);
  const parts: Part[] = [
    { key: 'allocated', label: trans.__('Tensors'), bytes: card.allocated },
    { key: 'cached', label: trans.__('Cache'), bytes: card.cached },
    {
      key: 'overhead',
      label: isSplit ? trans.__('Overhead') : trans.__('This kernel'),
      bytes: card.overhead
    },
    { key: 'started', label: trans.__('Its jobs'), bytes: ours },
    {
      key: 'other_processes',
      label: trans.__('Others'),
      bytes: card.other_processes && card.other_processes - ours
    },
    { key: 'driver', label: trans.__('Driver'), bytes: card.driver },
    { key: 'unattributed', label: trans.__('Unattributed'), bytes: card.unattributed },
    { key: 'free', label: trans.__('Free'), bytes: card.free }
  ];
  return parts.filter(part => part.bytes !== 0 || part.key === 'free');
}

function Account({ parts }: { parts: Part[] }): JSX.Element {
  return (
    <>
      <div className="gpumem-bar" aria-hidden>
        {parts.map(({ key, bytes }) => (
          <span key={key} data-part={key} style={{ flexGrow: bytes ?? 0 }} />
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

/** It is hatched wherever there is no reading, so that a gap cannot pass for an empty card. */
function Timeline(props: {
  card: ICard;
  seconds: number;
  label: string;
  gapLabel: string;
}): JSX.Element {
  const { card, seconds, label, gapLabel } = props;
  const points = card.timeline.filter(([age]) => age <= seconds);
  const total = card.total ?? Math.max(...points.map(([, used]) => used));
  const stretches = points.map(([age, used], i) => {
    const until = points[i + 1]?.[0] ?? 0;
    const width = age - until > LONGEST_GAP ? 1 : age - until;
    return { start: seconds - age, width, top: 1 - used / total };
  });
  const watched = stretches.map(({ start, width }) => `M${start} 1V0h${width}V1z`);
  const used = stretches.map(({ start, width, top }) => `M${start} 1V${top}h${width}V1z`);
  const hasGap = stretches.reduce((all, each) => all + each.width, 0) < seconds - LONGEST_GAP;
  return (
    <figure className="gpumem-timeline">
      <svg viewBox={`0 0 ${seconds} 1`} preserveAspectRatio="none" role="img" aria-label={label}>
        <path className="gpumem-watched" d={watched.join('')} />
        <path d={used.join('')} />
      </svg>
      <figcaption className="gpumem-row">
        <span className="gpumem-name">{label}</span>
        {hasGap && <i className="gpumem-gap" />}
        {hasGap && gapLabel}
      </figcaption>
    </figure>
  );
}
