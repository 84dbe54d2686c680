import type { TranslationBundle } from '@jupyterlab/translation';

import type { Bytes } from './server';

const UNITS = ['KiB', 'MiB', 'GiB', 'TiB'];

/** Three significant digits in binary units, as the kernel writes them. */
export function size(bytes: Bytes): string {
  if (bytes === null) {
    return '?';
  }
  let [value, unit] = [bytes, 'B'];
  for (const larger of UNITS) {
    if (Math.abs(value) >= 1023.5) {
      [value, unit] = [value / 1024, larger];
    }
  }
  const digits = unit === 'B' || Math.abs(value) >= 99.95 ? 0 : Math.abs(value) >= 9.995 ? 1 : 2;
  return `${value.toFixed(digits)} ${unit}`;
}

export function signed(bytes: number): string {
  return bytes >= 0 ? `+${size(bytes)}` : size(bytes);
}

export function idleFor(seconds: number, trans: TranslationBundle): string {
  if (seconds < 60) {
    return trans.__('idle');
  }
  return seconds < 5400
    ? trans.__('idle %1 min', Math.round(seconds / 60))
    : trans.__('idle %1 h', Math.round(seconds / 3600));
}

export function sum(sizes: Bytes[]): Bytes {
  return sizes.reduce<Bytes>((a, b) => (a === null || b === null ? null : a + b), 0);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
