/** Each card's account as a bar, and its timeline. */
import * as React from 'react';

import { size } from '../format';
import type { ICard, PartKey } from '../server';
import { type IProps, Note, Section } from './common';

const LONGEST_GAP = 4; // seconds between readings; over it, nobody was watching

export function Cards({ model, trans }: IProps): JSX.Element {
  const isSplit = model.kernelState?.status === 'loaded';
  const labels: Record<PartKey, string> = {
    allocated: trans.__('Tensors'),
    cached: trans.__('Cache'),
    overhead: isSplit ? trans.__('Overhead') : trans.__('This kernel'),
    other_processes: trans.__('Others'),
    driver: trans.__('Driver'),
    unattributed: trans.__('Unattributed'),
    free: trans.__('Free')
  };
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
            <b>
              {card.index === null ? trans.__('Card %1', card.nvml_index) : `GPU ${card.index}`}
            </b>
            <span className="gpumem-name gpumem-muted" title={card.name}>
              {card.name}
            </span>
            <span className="gpumem-size">{size(card.total)}</span>
          </div>
          <Account card={card} labels={labels} />
          {card.timeline.length > 0 && (
            <Timeline
              card={card}
              seconds={minutes * 60}
              label={trans.__('In use, last %1 min', minutes)}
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

function Account({ card, labels }: { card: ICard; labels: Record<PartKey, string> }): JSX.Element {
  const keys = (Object.keys(labels) as PartKey[]).filter(key => card[key] !== 0 || key === 'free');
  return (
    <>
      <div className="gpumem-bar" aria-hidden>
        {keys.map(key => (
          <span key={key} data-part={key} style={{ flexGrow: card[key] ?? 0 }} />
        ))}
      </div>
      <ul className="gpumem-legend">
        {keys.map(key => (
          <li key={key} className="gpumem-row">
            <i data-part={key} />
            <span className="gpumem-name">{labels[key]}</span>
            <span className="gpumem-size">{size(card[key])}</span>
          </li>
        ))}
      </ul>
    </>
  );
}

function Timeline(props: { card: ICard; seconds: number; label: string }): JSX.Element {
  const { card, seconds, label } = props;
  const points = card.timeline.filter(([age]) => age <= seconds);
  const columns = points.map(([age, used], i) => {
    const until = points[i + 1]?.[0] ?? 0;
    const width = age - until > LONGEST_GAP ? 1 : age - until;
    return `M${seconds - age} 1V${1 - used / (card.total ?? used)}h${width}V1z`;
  });
  return (
    <figure className="gpumem-timeline">
      <svg viewBox={`0 0 ${seconds} 1`} preserveAspectRatio="none" role="img" aria-label={label}>
        <path d={columns.join('')} />
      </svg>
      <figcaption>{label}</figcaption>
    </figure>
  );
}
