/** The current kernel's GPU memory in the status bar. */
import { VDomRenderer } from '@jupyterlab/ui-components';
import * as React from 'react';

import { COMMANDS, type IProps } from './components/common';
import { kernelSize, size } from './format';
import type { GpuModel } from './model';

export class GpuStatus extends VDomRenderer<GpuModel> {
  constructor(private readonly props: IProps) {
    super(props.model);
    this.id = 'gpumem-status';
  }

  get isActive(): boolean {
    const { settings, failure, overview, kernelState, front } = this.model;
    const isLocal = !!kernelState && kernelState.status !== 'remote';
    const hasFigures = !failure && !!overview?.cards.length && isLocal;
    return settings.showInStatusBar && front.isInFront && hasFigures;
  }

  protected render(): JSX.Element | null {
    const { trans, run } = this.props;
    const { kernelState: state, front } = this.model;
    const amount = trans.__('GPU: %1', kernelSize(state, trans));
    const title = trans.__('The GPU memory of %1', front.name);
    return (
      <button
        title={state?.why_unknown ? `${title}. ${state.why_unknown}.` : title}
        onClick={() => run(COMMANDS.open)}
      >
        {state?.parked ? trans.__('%1, %2 parked', amount, size(state.parked)) : amount}
      </button>
    );
  }
}
