import type { TranslationBundle } from '@jupyterlab/translation';

import type { Bytes, ICard, IKernelState, IProcess } from './server';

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

/** By `nvidia-smi`'s number, with PyTorch's where that differs, as the kernel names cards. */
export function cardName({ index, nvml_index }: Pick<ICard, 'index' | 'nvml_index'>): string {
  const isRenumbered = index !== null && nvml_index !== null && index !== nvml_index;
  return `GPU ${nvml_index ?? index}${isRenumbered ? ` (cuda:${index})` : ''}`;
}

export function nameOfDevice(cards: ICard[], index: number): string {
  return cardName(cards.find(card => card.index === index) ?? { index, nvml_index: null });
}

/** An orphan's notebook is known only by the full path that it had. */
export function processName(process: IProcess, trans: TranslationBundle): string {
  const notebook = process.kernel ? process.notebook : process.notebook?.split(/[/\\]/).pop();
  return notebook ?? process.command ?? process.name ?? trans.__('Unknown process');
}

const MOST_NAMES = 20;

export function listed(names: string[], trans: TranslationBundle): string {
  const shown = names.slice(0, MOST_NAMES).join(', ');
  const more = names.length - MOST_NAMES;
  return more > 0 ? trans.__('%1 and %2 more', shown, more) : shown;
}

/** Where NVML has no figure, what PyTorch has reserved is the nearest. */
export function kernelSize(state: IKernelState | null, trans: TranslationBundle): string {
  if (state && state.bytes !== null) {
    return size(state.bytes);
  }
  return state?.reserved ? `≥ ${size(state.reserved)}` : trans.__('unknown');
}
