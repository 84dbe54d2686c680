/** Puts a Fix button under a cell that has a diagnosis, for as long as that diagnosis holds. */
import { type Cell, CodeCell } from '@jupyterlab/cells';
import { type INotebookTracker, NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { VDomRenderer } from '@jupyterlab/ui-components';
import type { PanelLayout } from '@lumino/widgets';
import * as React from 'react';

import { pause } from './actions/task';
import type { IProps } from './components/common';
import { FixButton } from './components/diagnosis';
import { forgetFix } from './fixes';
import type { GpuModel } from './model';

// A kernel has written its state file this long after a cell.
const AFTER_A_CELL_MS = 1000;

/** Returns the count that the kernel has put on a diagnosis which `fix` can carry out. */
function countToFix(cell: CodeCell): number | undefined {
  const { outputs } = cell.model;
  for (let index = outputs.length - 1; index >= 0; index--) {
    const mark = outputs.get(index).metadata.gpumem as { fix?: unknown } | undefined;
    if (typeof mark?.fix === 'number') {
      return mark.fix;
    }
  }
  return undefined;
}

class FixBar extends VDomRenderer<GpuModel> {
  constructor(
    private readonly props: IProps,
    notebook: NotebookPanel,
    cell: CodeCell,
    private readonly kernelId: string,
    private readonly count: number
  ) {
    super(props.model);
    this.addClass('gpumem-fix-bar');
    (cell.layout as PanelLayout).addWidget(this);

    // Lumino disconnects these when the bar is disposed.
    notebook.model?.contentChanged.connect(() => this.update(), this);
    notebook.sessionContext.kernelChanged.connect(() => this.dispose(), this);
    notebook.sessionContext.statusChanged.connect((_, status) => {
      if (status === 'restarting' || status === 'autorestarting') {
        this.dispose();
      }
    }, this);
    // A cell's outputs are also cleared when it runs again.
    cell.model.outputs.changed.connect(() => {
      if (countToFix(cell) === undefined) {
        this.dispose();
      }
    }, this);
  }

  /** Another cell can stand in for this one, as the cell from `%gpumem fix` does. */
  async disposeIfOutdated(): Promise<void> {
    await pause(AFTER_A_CELL_MS);
    const overview = await this.model.server.overview(this.kernelId).catch(() => null);
    const state = overview?.kernel;
    if (state?.status === 'loaded' && state.diagnosis?.cell !== this.count) {
      this.dispose();
    }
  }

  protected render(): JSX.Element {
    return <FixButton {...this.props} kernelId={this.kernelId} count={this.count} />;
  }
}

export function addFixBars(props: IProps, notebooks: INotebookTracker): void {
  const bars = new WeakMap<NotebookPanel, FixBar>();
  const hasBar = (notebook: NotebookPanel) => bars.get(notebook)?.isDisposed === false;

  const afterCell = (notebook: NotebookPanel, cell: Cell) => {
    const kernelId = notebook.sessionContext.session?.kernel?.id;
    if (!kernelId || !(cell instanceof CodeCell)) {
      return;
    }
    const count = countToFix(cell);
    if (count !== undefined) {
      bars.get(notebook)?.dispose();
      forgetFix(kernelId);
      bars.set(notebook, new FixBar(props, notebook, cell, kernelId, count));
    } else if (hasBar(notebook)) {
      void bars.get(notebook)?.disposeIfOutdated();
    }
  };

  /** A cell that is moved or opened again has its old outputs, which may still be current. */
  const afterNewCells = async (notebook: NotebookPanel) => {
    await notebook.sessionContext.ready;
    const kernelId = notebook.sessionContext.session?.kernel?.id;
    const marked = notebook.content.widgets.filter(
      (cell): cell is CodeCell => cell instanceof CodeCell && countToFix(cell) !== undefined
    );
    if (!kernelId || hasBar(notebook) || marked.length === 0) {
      return;
    }
    const overview = await props.model.server.overview(kernelId).catch(() => null);
    const diagnosis = overview?.kernel?.diagnosis;
    const cell = marked.find(cell => cell.model?.id === diagnosis?.cell_id);
    if (cell && diagnosis?.cell && diagnosis.can_be_fixed && !hasBar(notebook)) {
      bars.set(notebook, new FixBar(props, notebook, cell, kernelId, diagnosis.cell));
    }
  };

  NotebookActions.executed.connect((_, { notebook, cell }) => {
    if (notebook.parent instanceof NotebookPanel) {
      afterCell(notebook.parent, cell);
    }
  });
  const follow = async (notebook: NotebookPanel) => {
    await notebook.context.ready;
    notebook.model?.cells.changed.connect(() => void afterNewCells(notebook));
    await afterNewCells(notebook);
  };
  notebooks.forEach(notebook => void follow(notebook));
  notebooks.widgetAdded.connect((_, notebook) => void follow(notebook));
}
