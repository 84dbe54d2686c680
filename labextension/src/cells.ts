/** Going to a cell, and adding one. */
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';

import type { KernelView } from './views';

/** By id, which a cell keeps when it is moved. False if it has been deleted. */
export function goToCell(panel: NotebookPanel, id: string | null): boolean {
  const notebook = panel.content;
  const index = notebook.widgets.findIndex(cell => cell.model.id === id);
  if (index >= 0) {
    notebook.deselectAll();
    notebook.activeCellIndex = index;
    void notebook.scrollToItem(index);
    panel.activate();
  }
  return index >= 0;
}

/** Add the code below the active cell, or at a console's prompt. Running it is left to the user. */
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
