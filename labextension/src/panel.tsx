/** The sidebar. */
import { LabIcon, VDomRenderer } from '@jupyterlab/ui-components';
import type { Message } from '@lumino/messaging';
import * as React from 'react';

import { Cards } from './components/gpus';
import { type IProps, Note, Section } from './components/common';
import { CurrentNotebook } from './components/notebook';
import { Processes } from './components/processes';
import type { Failure, GpuModel } from './model';

export const chipIcon = new LabIcon({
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
    const { failure, overview } = this.model;
    if (failure || !overview) {
      return (
        <Section title={this.title.caption}>
          <Note
            text={failure ? this.explain(failure) : this.props.trans.__('Reading the cards…')}
          />
        </Section>
      );
    }
    return (
      <>
        <div className="gpumem-pending" role="status">
          {this.model.pending}
        </div>
        <Cards {...this.props} />
        <CurrentNotebook {...this.props} />
        {!overview.problem && <Processes {...this.props} />}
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

  private explain({ kind, message }: Failure): string {
    const { trans } = this.props;
    return {
      missing: trans.__(
        'The server extension is not running. Run `jupyter server extension enable jupyter_gpumem`, and restart the server.'
      ),
      forbidden: trans.__(
        'The server does not let you see its kernels. Log in again, or ask its administrator.'
      ),
      other: trans.__(
        'The server does not answer (%1). This keeps trying; check that it is running.',
        message
      )
    }[kind];
  }
}
