/** What the current kernel's latest cells did. */
import { Notification } from '@jupyterlab/apputils';
import { NotebookPanel } from '@jupyterlab/notebook';
import * as React from 'react';

import { goToCell } from '../cells';
import { nameOfDevice, signed, size } from '../format';
import type { ICell } from '../server';
import type { IStateProps } from './common';

const MOST_CELLS = 12;

/** A cell's title has a line to itself, with a line for each card under it. */
export function Cells({ model, state, view, trans }: IStateProps): JSX.Element {
  const cards = model.overview?.cards ?? [];
  const go = ({ cell_id }: ICell) => {
    if (!(view instanceof NotebookPanel)) {
      view.activate();
    } else if (!goToCell(view, cell_id)) {
      Notification.info(trans.__('That cell is no longer in the notebook.'), { autoClose: 4000 });
    }
  };
  return (
    <>
      <h3 className="gpumem-row">
        <span className="gpumem-name">{trans.__('Cells')}</span>
        <span className="gpumem-column">{trans.__('Change')}</span>
        <span className="gpumem-column">{trans.__('Peak')}</span>
      </h3>
      <ul className="gpumem-cells">
        {state.cells
          .slice(-MOST_CELLS)
          .reverse()
          .map((cell, i) => (
            <li key={i}>
              <button title={cell.title} onClick={() => go(cell)}>
                <span className="gpumem-row">
                  <span className="gpumem-muted">[{cell.count ?? ' '}]</span>
                  <code className="gpumem-name">{cell.title}</code>
                  {!cell.ok && <span className="gpumem-failed">{trans.__('failed')}</span>}
                </span>
                {cell.devices.map(({ index, allocated_delta, peak }) => (
                  <span key={index} className="gpumem-row">
                    <span className="gpumem-name gpumem-muted">
                      {cards.length > 1 && nameOfDevice(cards, index)}
                    </span>
                    <span className="gpumem-column">{signed(allocated_delta)}</span>
                    <span className="gpumem-column gpumem-muted">{size(peak)}</span>
                  </span>
                ))}
              </button>
            </li>
          ))}
      </ul>
    </>
  );
}
