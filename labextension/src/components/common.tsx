/** The commands' ids, and the small components that every section uses. */
import type { TranslationBundle } from '@jupyterlab/translation';
import { addIcon, Button, caretDownIcon, caretRightIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { insertCode } from '../cells';
import type { GpuModel } from '../model';
import type { IKernelState, IKernelSummary } from '../server';
import type { KernelView } from '../views';

export const COMMANDS = {
  open: 'gpumem:open',
  load: 'gpumem:load',
  fix: 'gpumem:fix',
  clean: 'gpumem:clean',
  park: 'gpumem:park',
  resume: 'gpumem:resume',
  restore: 'gpumem:restore',
  replace: 'gpumem:replace',
  discard: 'gpumem:delete-kept',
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

/** A section folds at a click on its title, which is styled as those of JupyterLab's own panels. */
export function Section(props: { title: string; children: React.ReactNode }): JSX.Element {
  const [isOpen, setIsOpen] = React.useState(true);
  const Caret = isOpen ? caretDownIcon.react : caretRightIcon.react;
  return (
    <section className="gpumem-section" aria-label={props.title}>
      <h2>
        <button aria-expanded={isOpen} onClick={() => setIsOpen(!isOpen)}>
          <Caret tag="span" />
          {props.title}
        </button>
      </h2>
      <div hidden={!isOpen}>{props.children}</div>
    </section>
  );
}

interface IActionProps {
  label: string;
  title: string;
  disabled?: boolean;
  isPrimary?: boolean;
  onClick: () => void;
}

/** This button uses `aria-disabled`, because a truly disabled one loses the keyboard's focus. */
export function Action(props: IActionProps): JSX.Element {
  const { label, title, disabled = false, isPrimary, onClick } = props;
  const onFirstClick = (event: React.MouseEvent) => {
    // A quick action is over before the second click of a double click, which would start another.
    if (!disabled && event.detail <= 1) {
      onClick();
    }
  };
  return (
    <Button
      className={isPrimary ? 'gpumem-action gpumem-primary' : 'gpumem-action'}
      title={title}
      aria-disabled={disabled}
      onClick={onFirstClick}
    >
      {label}
    </Button>
  );
}

/** An action loads the extension by itself in a kernel that lacks it. */
export function canTakeRequests({ status }: IKernelSummary): boolean {
  return status === 'loaded' || status === 'unloaded';
}

/** Offers Park or Resume. A kernel that has both parked tensors and new ones gets both. */
export function ParkOrResume(
  props: IProps & { kernel: IKernelSummary; name: string }
): JSX.Element | null {
  const { model, trans, run, kernel, name } = props;
  if (!canTakeRequests(kernel)) {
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
export function Insertable(props: IKernelProps & { code: string; effect?: string }): JSX.Element {
  const { trans, view, code, effect = '' } = props;
  return (
    <button
      className="gpumem-fix"
      title={`${trans.__('Click to insert this code as a new cell.')} ${effect}`}
      onClick={() => insertCode(view, code)}
    >
      <addIcon.react tag="span" />
      <span>{code}</span>
    </button>
  );
}
