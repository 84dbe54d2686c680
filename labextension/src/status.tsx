/** The current kernel's GPU memory in the status bar. */
import { VDomRenderer } from '@jupyterlab/ui-components';
import * as React from 'react';

import { COMMANDS, type IProps } from './components/common';
import { size } from './format';
import type { GpuModel } from './model';

export class GpuStatus extends VDomRenderer<GpuModel> {
  constructor(private readonly props: IProps) {
    super(props.model);
    this.id = 'gpumem-status';
  }

  get isActive(): boolean {
    const { settings, failure, overview, kernelState } = this.model;
    const isLocal = !!kernelState && kernelState.status !== 'remote';
    return settings.showInStatusBar && !failure && !!overview?.cards.length && isLocal;
  }

  protected render(): JSX.Element | null {
    const { trans, run } = this.props;
    const state = this.model.kernelState;
    // Where NVML has no sizes, what PyTorch has reserved is the nearest figure.
    const amount =
      state?.bytes === null && state.reserved
        ? `≥ ${size(state.reserved)}`
        : size(state?.bytes ?? null);
    return (
      <button title={trans.__("This kernel's GPU memory")} onClick={() => run(COMMANDS.open)}>
        {trans.__('GPU: %1', amount)}
      </button>
    );
  }
}
