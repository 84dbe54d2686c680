/** The two widgets: the sidebar, and the item in the status bar. */
import type { TranslationBundle } from '@jupyterlab/translation';
import { LabIcon, VDomRenderer } from '@jupyterlab/ui-components';
import type { Message } from '@lumino/messaging';
import * as React from 'react';

import { Action, COMMANDS, type IProps, Section } from './components/common';
import { Gpus } from './components/gpus';
import { CurrentNotebook } from './components/notebook';
import { Processes } from './components/processes';
import { Note } from './components/text';
import { kernelSize, size } from './format';
import type { GpuModel, IFailure } from './model';

const chipIcon = new LabIcon({
  name: 'jupyter-gpumem:chip',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16">
    <path class="jp-icon3 jp-icon-selectable" fill="#616161" fill-rule="evenodd" d="M5 5h2V2h2v3h2V2h2v3h2V2h2v3h2v2h3v2h-3v2h3v2h-3v2h3v2h-3v2h-2v3h-2v-3h-2v3h-2v-3H9v3H7v-3H5v-2H2v-2h3v-2H2v-2h3V9H2V7h3zm2 2v5h10V7z"/>
  </svg>`
});

export class GpuPanel extends VDomRenderer<GpuModel> {
  constructor(private readonly props: IProps) {
    super(props.model);
    this.id = 'gpumem-panel';
    this.title.icon = chipIcon;
    this.title.caption = props.trans.__('GPU Memory');
    this.node.tabIndex = -1;
    this.node.setAttribute('role', 'region');
    this.node.setAttribute('aria-label', this.title.caption);
  }

  protected render(): JSX.Element {
    const { failure, overview, pending } = this.model;
    const { trans } = this.props;
    if (failure) {
      return this.renderNote(explainFailure(failure, trans));
    }
    if (!overview) {
      return this.renderNote(trans.__('Reading the GPUs…'));
    }
    return (
      <>
        <div className="gpumem-pending" role="status">
          {pending && <span className="gpumem-name">{pending.text}</span>}
          {pending?.cancel && (
            <Action label={trans.__('Cancel')} title={pending.text} onClick={pending.cancel} />
          )}
        </div>
        <Gpus {...this.props} />
        <CurrentNotebook {...this.props} />
        {!this.model.gpuProblem && <Processes {...this.props} overview={overview} />}
      </>
    );
  }

  protected override onAfterAttach(message: Message): void {
    super.onAfterAttach(message);
    this.model.setPanelVisible(this.isVisible);
  }

  protected override onAfterShow(): void {
    this.model.setPanelVisible(true);
  }

  protected override onBeforeHide(): void {
    this.model.setPanelVisible(false);
  }

  protected override onBeforeDetach(message: Message): void {
    super.onBeforeDetach(message);
    this.model.setPanelVisible(false);
  }

  protected override onActivateRequest(): void {
    this.node.focus();
  }

  private renderNote(text: string): JSX.Element {
    return (
      <Section title={this.title.caption}>
        <Note text={text} />
      </Section>
    );
  }
}

function explainFailure({ kind, message }: IFailure, trans: TranslationBundle): string {
  switch (kind) {
    case 'no-extension':
      return trans.__(
        'The server extension is not running. Run `jupyter server extension enable jupyter_gpumem`, and restart the server.'
      );
    case 'forbidden':
      return trans.__(
        'The server does not let you see its kernels. Log in again, or ask its administrator.'
      );
    case 'other':
      return trans.__(
        'The server does not answer (%1). Check that it is running. The sidebar keeps trying.',
        message
      );
  }
}

export class GpuStatus extends VDomRenderer<GpuModel> {
  constructor(private readonly props: IProps) {
    super(props.model);
    this.id = 'gpumem-status';
  }

  get isActive(): boolean {
    const { settings, failure, gpus, kernelState, views } = this.model;
    if (!settings.showInStatusBar || !views.isCurrentInFront) {
      return false;
    }
    if (failure || gpus.length === 0 || !kernelState) {
      return false;
    }
    return kernelState.status !== 'remote';
  }

  protected render(): JSX.Element {
    const { trans, run } = this.props;
    const { kernelState: state, views } = this.model;
    let label = trans.__('GPU: %1', kernelSize(state, trans));
    if (state?.parked) {
      label = trans.__('%1, %2 parked', label, size(state.parked));
    }
    if (state?.spilled) {
      label = trans.__('%1, %2 spilled', label, size(state.spilled));
    }
    let title = trans.__('The GPU memory of %1', views.currentName);
    if (state?.why_unknown) {
      title = `${title}. ${state.why_unknown}.`;
    }
    return (
      <button title={title} onClick={() => run(COMMANDS.open)}>
        {label}
      </button>
    );
  }
}
