/** Going to a cell, and adding one. */
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';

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

/** Add the code below the active cell, and leave running it to the user. */
export function insertCell(panel: NotebookPanel, code: string): void {
  const notebook = panel.content;
  NotebookActions.insertBelow(notebook);
  if (notebook.activeCell?.model.type !== 'code') {
    NotebookActions.changeCellType(notebook, 'code');
  }
  notebook.activeCell?.model.sharedModel.setSource(code);
  panel.activate();
}
