/** Finds, shows and adds cells. */
import type { Cell, CodeCell } from '@jupyterlab/cells';
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';

import type { ICellChange } from './kernel';
import type { KernelView } from './views';

/** A cell's id survives a move. The kernel lacks the ids of cells that ran before it had us. */
export interface ICellReference {
  count: number | null;
  cell_id: string | null;
}

export function findCell(notebook: NotebookPanel, reference: ICellReference): Cell | undefined {
  const { count, cell_id: id } = reference;
  const cells = notebook.content.widgets;
  if (id) {
    return cells.find(cell => cell.model.id === id);
  }
  return cells.find(cell => count !== null && (cell as CodeCell).model.executionCount === count);
}

export function isAsItRan(notebook: NotebookPanel, change: ICellChange): boolean {
  const source = findCell(notebook, change)?.model.sharedModel.getSource();
  return source?.trimEnd() === change.as_it_ran.trimEnd();
}

/** Returns false if the cell has been deleted. */
export function goToCell(view: KernelView, reference: ICellReference): boolean {
  if (view instanceof NotebookPanel) {
    const cell = findCell(view, reference);
    if (!cell) {
      return false;
    }
    const notebook = view.content;
    notebook.deselectAll();
    notebook.activeCellIndex = notebook.widgets.indexOf(cell);
    void notebook.scrollToItem(notebook.activeCellIndex);
  }
  view.activate();
  return true;
}

/** Adds the code below the active cell, or at a console's prompt, without running it. */
export function insertCode(view: KernelView, code: string): void {
  if (view instanceof NotebookPanel) {
    const notebook = view.content;
    NotebookActions.insertBelow(notebook);
    if (notebook.activeCell?.model.type !== 'code') {
      NotebookActions.changeCellType(notebook, 'code');
    }
    notebook.activeCell?.model.sharedModel.setSource(code);
  } else {
    view.console?.replaceSelection(code);
  }
  view.activate();
}
