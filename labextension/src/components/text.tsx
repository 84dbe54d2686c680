/** Paragraphs, diffs and the bodies of dialogs. */
import * as React from 'react';

import { splitAtSizes } from '../format';
import type { IDiff } from '../kernel';

const DIFF_CLASSES: Record<string, string> = { '-': 'gpumem-removed', '+': 'gpumem-added' };

/** Text between backticks is set as code, and a size is kept on one line. */
export function Prose({ text }: { text: string }): JSX.Element {
  const pieces = text.split('`').map((piece, index) => {
    const isCode = index % 2 === 1;
    return isCode ? <code key={index}>{piece}</code> : <WithSizes key={index} text={piece} />;
  });
  return <>{pieces}</>;
}

function WithSizes({ text }: { text: string }): JSX.Element {
  const pieces = splitAtSizes(text).map((piece, index) => {
    const isSize = index % 2 === 1;
    return (
      <span key={index} className={isSize ? 'gpumem-size' : undefined}>
        {piece}
      </span>
    );
  });
  return <>{pieces}</>;
}

export function Note({ text }: { text: string }): JSX.Element {
  return (
    <p className="gpumem-note">
      <Prose text={text} />
    </p>
  );
}

export function Notes({ texts }: { texts: string[] }): JSX.Element {
  return (
    <>
      {texts.map((text, index) => (
        <Note key={index} text={text} />
      ))}
    </>
  );
}

export function Diffs({ diffs }: { diffs: IDiff[] }): JSX.Element {
  return (
    <>
      {diffs.map(({ place, lines }) => (
        <figure key={place} className="gpumem-diff">
          <figcaption className="gpumem-muted">{place}</figcaption>
          <pre className="gpumem-code">
            {lines.map((line, index) => (
              <div key={index} className={DIFF_CLASSES[line.charAt(0)]}>
                {line}
              </div>
            ))}
          </pre>
        </figure>
      ))}
    </>
  );
}

/** What the user is about to lose. */
export interface ILosses {
  heading: string;
  items: string[];
}

export function dialogBody(paragraphs: string[], losses?: ILosses): JSX.Element {
  return (
    <div className="gpumem-dialog">
      <Notes texts={paragraphs} />
      {losses && (
        <div className="gpumem-losses" role="alert">
          <b>{losses.heading}</b>
          <div>
            <Notes texts={losses.items} />
          </div>
        </div>
      )}
    </div>
  );
}
