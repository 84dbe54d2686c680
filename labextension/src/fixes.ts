/** Remembers the fix that was carried out in each kernel, also across a reload of the page. */
import type { ICellChange } from './kernel';

export interface IFixDone {
  /** The cell that failed had this count. */
  count: number;
  notes: string[];
  nextStep: string;
  changed: ICellChange[];
}

function keyOf(kernelId: string): string {
  return `jupyter-gpumem:fix:${kernelId}`;
}

export function rememberFix(kernelId: string, done: IFixDone): void {
  sessionStorage.setItem(keyOf(kernelId), JSON.stringify(done));
}

export function forgetFix(kernelId: string): void {
  sessionStorage.removeItem(keyOf(kernelId));
}

export function lastFix(kernelId: string): IFixDone | null {
  return JSON.parse(sessionStorage.getItem(keyOf(kernelId)) ?? 'null') as IFixDone | null;
}
