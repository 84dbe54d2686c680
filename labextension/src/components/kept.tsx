/** The files of kept variables that wait for the current notebook. */
import * as React from 'react';

import { dateAndTime, describeVariables, size } from '../format';
import type { IKeptFile } from '../server';
import { Action, COMMANDS, type IProps, Section } from './common';

export function KeptFiles(props: IProps): JSX.Element | null {
  const { model, trans } = props;
  if (model.keptFiles.length === 0) {
    return null;
  }
  return (
    <Section title={trans.__('Kept variables')}>
      <ul className="gpumem-kept">
        {model.keptFiles.map(file => (
          <KeptFile key={file.path} {...props} file={file} />
        ))}
      </ul>
    </Section>
  );
}

function KeptFile({ model, trans, run, file }: IProps & { file: IKeptFile }): JSX.Element {
  const actions = [
    {
      command: COMMANDS.restore,
      label: trans.__('Restore'),
      title: trans.__('Load these variables, except those whose names are taken')
    },
    {
      command: COMMANDS.replace,
      label: trans.__('Replace'),
      title: trans.__('Load these variables, and overwrite those with the same names')
    },
    {
      command: COMMANDS.discard,
      label: trans.__('Delete'),
      title: trans.__('Delete this file')
    }
  ];
  return (
    <li>
      <div className="gpumem-row" title={file.path}>
        <span className="gpumem-name">{dateAndTime(file.time)}</span>
        <span className="gpumem-size">{size(file.bytes)}</span>
      </div>
      <div className="gpumem-muted">{describeVariables(file, trans)}</div>
      {file.lost_notebook && (
        <div className="gpumem-muted">
          {trans.__('From %1, which has been renamed, moved or deleted.', file.lost_notebook)}
        </div>
      )}
      <div className="gpumem-buttons">
        {actions.map(({ command, label, title }) => (
          <Action
            key={command}
            label={label}
            title={title}
            isPrimary={command === COMMANDS.restore && !file.lost_notebook}
            disabled={!!model.pending}
            onClick={() => run(command, { path: file.path })}
          />
        ))}
      </div>
    </li>
  );
}
