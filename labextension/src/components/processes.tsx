/** Everyone on the cards. */
import type { TranslationBundle } from '@jupyterlab/translation';
import * as React from 'react';

import { idleFor, size } from '../format';
import type { IProcess } from '../server';
import { Action, COMMANDS, type IProps, Note, Section } from './common';

export function Processes({ model, trans, run }: IProps): JSX.Element {
  const { processes = [], cards = [] } = model.overview ?? {};
  return (
    <Section title={trans.__('On the cards')}>
      {!processes.length && <Note text={trans.__('NVML lists no process.')} />}
      <ul className="gpumem-processes">
        {processes.map(process => {
          const { kernel, pid } = process;
          const name =
            process.notebook ?? process.command ?? process.name ?? trans.__('Unknown process');
          const card = cards.length > 1 ? trans.__('card %1', process.nvml_index) : '';
          return (
            <li key={`${pid} ${process.uuid}`} data-kind={process.kind}>
              <div className="gpumem-row">
                <span className="gpumem-name" title={name}>
                  {name}
                </span>
                <span className="gpumem-size">{size(process.bytes)}</span>
              </div>
              <div className="gpumem-row">
                <span className="gpumem-details gpumem-muted">
                  {[...marks(process, trans), card, `pid ${pid}`].filter(Boolean).join(' · ')}
                </span>
                {kernel && kernel.id !== model.kernel?.id && (
                  <Action
                    label={trans.__('Release')}
                    title={trans.__('Restart or shut down the kernel of %1', name)}
                    onClick={() => run(COMMANDS.release, { kernel: kernel.id })}
                  />
                )}
                {process.kind === 'orphan' && (
                  <Action
                    label={trans.__('End')}
                    title={trans.__('End the processes that keep this memory')}
                    onClick={() => run(COMMANDS.end, { pid })}
                  />
                )}
              </div>
            </li>
          );
        })}
      </ul>
    </Section>
  );
}

function marks(
  { kernel, kind, mine, user, note }: IProcess,
  trans: TranslationBundle
): (string | null)[] {
  if (kernel) {
    const activity = kernel.busy ? trans.__('running') : idleFor(kernel.idle_seconds, trans);
    return [kernel.closed ? trans.__('tab closed') : null, activity];
  }
  const kinds = {
    orphan: trans.__('orphan'),
    kernel: trans.__("another server's kernel"),
    other: note
  };
  return [kinds[kind], mine ? null : user];
}
