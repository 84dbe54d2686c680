/** Sizes, times and names, as the user reads them. */
import type { TranslationBundle } from '@jupyterlab/translation';

import type { Bytes, IGpu, IKeptFile, IKernelState, IProcess } from './server';

const UNITS = ['KiB', 'MiB', 'GiB', 'TiB'];
const MAX_NAMES = 20;
const MAX_KEPT_NAMES = 8;
const SIZE = /([-+]?\d[\d.,]* (?:[KMGT]i)?B\b)/;
const MINUTE = 60;
const HOUR = 3600;

/** Writes a size as the kernel does, with three significant digits and a binary unit. */
export function size(bytes: Bytes): string {
  if (bytes === null) {
    return '?';
  }
  let value = bytes;
  let unit = 'B';
  for (const largerUnit of UNITS) {
    if (Math.abs(value) >= 1023.5) {
      value /= 1024;
      unit = largerUnit;
    }
  }
  const decimals = unit === 'B' ? 0 : decimalsFor(Math.abs(value));
  return `${value.toFixed(decimals)} ${unit}`;
}

/** The limits are the smallest values that are rounded up to 100 and to 10. */
function decimalsFor(value: number): number {
  if (value >= 99.95) {
    return 0;
  }
  return value >= 9.995 ? 1 : 2;
}

/** Every second piece is a size. */
export function splitAtSizes(text: string): string[] {
  return text.split(SIZE);
}

/** A notification takes no markup, so its sizes are held together by spaces that do not break. */
export function asPlainText(message: string): string {
  const pieces = splitAtSizes(message.replace(/`/g, '')).map((piece, index) => {
    const isSize = index % 2 === 1;
    return isSize ? piece.replace(' ', '\u00a0') : piece;
  });
  return pieces.join('');
}

export function signedSize(bytes: number): string {
  return bytes >= 0 ? `+${size(bytes)}` : size(bytes);
}

/** The total is unknown if any one size is. */
export function totalBytes(entries: { bytes: Bytes }[]): Bytes {
  let total = 0;
  for (const { bytes } of entries) {
    if (bytes === null) {
      return null;
    }
    total += bytes;
  }
  return total;
}

/** Where the driver has no figure, what PyTorch has reserved is a lower bound. */
export function kernelSize(state: IKernelState | null, trans: TranslationBundle): string {
  if (state && state.bytes !== null) {
    return size(state.bytes);
  }
  if (state?.reserved) {
    return `≥ ${size(state.reserved)}`;
  }
  return trans.__('unknown');
}

export function idleFor(seconds: number, trans: TranslationBundle): string {
  if (seconds < MINUTE) {
    return trans.__('idle');
  }
  if (seconds < 90 * MINUTE) {
    return trans.__('idle %1 min', Math.round(seconds / MINUTE));
  }
  return trans.__('idle %1 h', Math.round(seconds / HOUR));
}

export function cellName(count: number | null): string {
  return `In[${count ?? ' '}]`;
}

export function dateAndTime(seconds: number): string {
  const date = new Date(seconds * 1000);
  return date.toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'short' });
}

export function describeVariables(file: IKeptFile, trans: TranslationBundle): string {
  if (file.variable_count === 0) {
    return trans.__('no variables that can be read');
  }
  return listed(file.variables.slice(0, MAX_KEPT_NAMES), trans, file.variable_count);
}

export function describeFile(file: IKeptFile, trans: TranslationBundle): string {
  const variables = describeVariables(file, trans);
  return trans.__('Kept on %1 (%2): %3.', dateAndTime(file.time), size(file.bytes), variables);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Names a GPU as the kernel does: by nvidia-smi's number, and PyTorch's too if that differs. */
export function gpuName({ index, nvml_index }: Pick<IGpu, 'index' | 'nvml_index'>): string {
  if (nvml_index === null) {
    return `GPU ${index}`;
  }
  if (index === null || index === nvml_index) {
    return `GPU ${nvml_index}`;
  }
  return `GPU ${nvml_index} (cuda:${index})`;
}

/** Names the GPU that has this index in PyTorch. */
export function deviceName(gpus: IGpu[], index: number): string {
  const gpu = gpus.find(gpu => gpu.index === index);
  return gpuName(gpu ?? { index, nvml_index: null });
}

export function processName(process: IProcess, trans: TranslationBundle): string {
  if (process.notebook === null) {
    return process.command ?? process.name ?? trans.__('Unknown process');
  }
  if (process.kernel) {
    return process.notebook;
  }
  // A notebook that is not this server's comes with its full path, which is too long to show.
  return process.notebook.replace(/^.*[/\\]/, '');
}

/** `count` is the number of all names, if only the first are given. */
export function listed(names: string[], trans: TranslationBundle, count = names.length): string {
  const shown = names.slice(0, MAX_NAMES);
  if (count > shown.length) {
    return trans.__('%1 and %2 more', shown.join(', '), count - shown.length);
  }
  return shown.join(', ');
}
