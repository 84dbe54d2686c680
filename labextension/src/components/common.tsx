import type { TranslationBundle } from '@jupyterlab/translation';
import { Button } from '@jupyterlab/ui-components';
import * as React from 'react';

import type { KernelView } from '../views';
import type { GpuModel } from '../model';
import type { IKernelState, IKernelSummary } from '../server';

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

export type IStateProps = IProps & { state: IKernelState; view: KernelView };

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

/** A disabled button would lose the keyboard's focus, so this only says that it is. */
export function Action(props: {
  label: string;
  title: string;
  disabled?: boolean;
  onClick: () => void;
}): JSX.Element {
  const { label, title, disabled = false, onClick } = props;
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

/** Park or Resume, for a kernel that can. With both, it has parked tensors and new ones. */
export function ParkOrResume(
  props: IProps & { kernel: IKernelSummary; name: string }
): JSX.Element {
  const { model, trans, run, kernel, name } = props;
  if (!kernel.requests?.includes('park')) {
    return <></>;
  }
  const isBlocked = !!model.pending || (!!kernel.busy && kernel.id !== model.kernel?.id);
  const park = {
    command: COMMANDS.park,
    label: trans.__('Park'),
    title: trans.__('Move the tensors of %1 off the cards, until Resume', name)
  };
  const resume = {
    command: COMMANDS.resume,
    label: trans.__('Resume'),
    title: trans.__('Bring the parked tensors of %1 back', name)
  };
  const offers = kernel.parked ? [resume, ...(kernel.reserved ? [park] : [])] : [park];
  return (
    <>
      {offers.map(({ command, ...words }, place) => (
        <Action
          key={place}
          {...words}
          disabled={isBlocked}
          onClick={() => run(command, { kernel: kernel.id })}
        />
      ))}
    </>
  );
}
