import * as React from 'react';

import { Note } from './common';

/** The body of a dialog. */
export function paragraphs(texts: string[]): JSX.Element {
  return (
    <div className="gpumem-dialog">
      {texts.map((text, i) => (
        <Note key={i} text={text} />
      ))}
    </div>
  );
}
