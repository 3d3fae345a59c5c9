"""The metrics, by type of forecast.

- ACC is pooled over times and cells, and is undefined for a forecast that equals the climatology.
- FSS is summed over all forecasts before the ratio is taken. A window counts if its center was observed and it lies
  within the grid or crosses a periodic boundary. Its fractions are of its observed cells.
- The spectrum needs 8 x 8 cells. Missing observations are filled smoothly in both fields. It measures sharpness,
  including that of fixed terrain, and not accuracy: persistence scores about 1.
- SSIM uses uniform 7 x 7 windows without missing values, as in scikit-image. PSNR is limited to 100 dB per frame, and
  many perfect frames inflate its mean. Both measure values from the low end of the range, so Kelvin and Celsius score
  alike.
- The spread of m members includes the factor (m + 1) / m, and ties are split evenly between ranks. RPSS excludes
  locations whose terciles coincide.
"""
