import type { TranslationBundle } from '@jupyterlab/translation';
import { Button } from '@jupyterlab/ui-components';
import * as React from 'react';

import type { GpuModel } from '../model';

export const COMMANDS = {
  open: 'gpumem:open',
  load: 'gpumem:load',
  clean: 'gpumem:clean',
  release: 'gpumem:release',
  end: 'gpumem:end-orphan'
};

export interface IProps {
  model: GpuModel;
  trans: TranslationBundle;
  run: (command: string, args?: Record<string, string | number>) => void;
}

export function Section(props: { title: string; children: React.ReactNode }): JSX.Element {
  return (
    <section className="gpumem-section" aria-label={props.title}>
      <h2 title={props.title}>{props.title}</h2>
      {props.children}
    </section>
  );
}

/** A sentence, in which what stands between backticks is code. */
export function Note({ text }: { text: string }): JSX.Element {
  const parts = text.split('`').map((part, i) => (i % 2 ? <code key={i}>{part}</code> : part));
  return <p className="gpumem-note">{parts}</p>;
}

export function Action(props: {
  label: string;
  title: string;
  disabled?: boolean;
  onClick: () => void;
}): JSX.Element {
  const { label, ...rest } = props;
  return (
    <Button className="gpumem-action" {...rest}>
      {label}
    </Button>
  );
}
