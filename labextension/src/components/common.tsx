/** The commands' ids, and the small components that every section uses. */
import type { TranslationBundle } from '@jupyterlab/translation';
import { Button } from '@jupyterlab/ui-components';
import * as React from 'react';

import type { GpuModel } from '../model';
import type { IKernelState, IKernelSummary } from '../server';
import { insertCode, type KernelView } from '../views';

export const COMMANDS = {
  open: 'gpumem:open',
  load: 'gpumem:load',
  clean: 'gpumem:clean',
  park: 'gpumem:park',
  resume: 'gpumem:resume',
  restore: 'gpumem:restore',
  release: 'gpumem:release',
  end: 'gpumem:end-orphan'
};

export interface IProps {
  model: GpuModel;
  trans: TranslationBundle;
  run: (command: string, args?: Record<string, string | number>) => void;
}

export interface IKernelProps extends IProps {
  state: IKernelState;
  view: KernelView;
}

export function Section(props: { title: string; children: React.ReactNode }): JSX.Element {
  return (
    <section className="gpumem-section" aria-label={props.title}>
      <h2 title={props.title}>{props.title}</h2>
      {props.children}
    </section>
  );
}

/** Shows a paragraph. Text between backticks is set as code. */
export function Note({ text }: { text: string }): JSX.Element {
  const pieces = text.split('`').map((piece, index) => {
    const isCode = index % 2 === 1;
    return isCode ? <code key={index}>{piece}</code> : piece;
  });
  return <p className="gpumem-note">{pieces}</p>;
}

export function Notes({ texts }: { texts: string[] }): JSX.Element {
  return (
    <>
      {texts.map((text, index) => (
        <Note key={index} text={text} />
      ))}
    </>
  );
}

export function dialogBody(paragraphs: string[]): JSX.Element {
  return (
    <div className="gpumem-dialog">
      <Notes texts={paragraphs} />
    </div>
  );
}

interface IActionProps {
  label: string;
  title: string;
  disabled: boolean;
  onClick: () => void;
}

/** This button uses `aria-disabled`, because a truly disabled one loses the keyboard's focus. */
export function Action({ label, title, disabled, onClick }: IActionProps): JSX.Element {
  return (
    <Button
      className="gpumem-action"
      title={title}
      aria-disabled={disabled}
      onClick={disabled ? undefined : onClick}
    >
      {label}
    </Button>
  );
}

/** Offers Park or Resume. A kernel that has both parked tensors and new ones gets both. */
export function ParkOrResume(
  props: IProps & { kernel: IKernelSummary; name: string }
): JSX.Element | null {
  const { model, trans, run, kernel, name } = props;
  if (kernel.status !== 'loaded') {
    return null;
  }
  const offers = [];
  if (kernel.parked || kernel.spilled) {
    const title = trans.__('Move the tensors of %1 back to the GPU', name);
    offers.push({ command: COMMANDS.resume, label: trans.__('Resume'), title });
  }
  if (!kernel.parked || kernel.reserved) {
    const title = trans.__('Move the tensors of %1 off the GPU until they are needed', name);
    offers.push({ command: COMMANDS.park, label: trans.__('Park'), title });
  }
  const isBusyElsewhere = kernel.busy && kernel.id !== model.kernel?.id;
  // With its position as its key, a button keeps the focus when Park turns into Resume.
  return (
    <>
      {offers.map(({ command, label, title }, position) => (
        <Action
          key={position}
          label={label}
          title={title}
          disabled={!!model.pending || isBusyElsewhere}
          onClick={() => run(command, { kernel: kernel.id })}
        />
      ))}
    </>
  );
}

/** Shows code that a click inserts into the notebook. */
export function Fix(props: IKernelProps & { code: string; effect?: string }): JSX.Element {
  const { trans, view, code, effect = '' } = props;
  return (
    <button
      className="gpumem-fix"
      title={`${trans.__('Click to insert this code as a new cell.')} ${effect}`}
      onClick={() => insertCode(view, code)}
    >
      {code}
    </button>
  );
}
